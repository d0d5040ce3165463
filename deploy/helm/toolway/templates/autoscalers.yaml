{{- range $role := list "api" "worker" }}
{{- $own := get $.Values $role }}
{{- if gt (int $own.replicas.max) (int $own.replicas.min) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "toolway.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "toolway.name" $ }}-{{ $role }}}
  minReplicas: {{ $own.replicas.min }}
  maxReplicas: {{ $own.replicas.max }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $own.autoscaling.cpuPercent }}}
    {{- with $own.autoscaling.memoryPercent }}
    - type: Resource
      resource:
        name: memory
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
    {{- with $own.autoscaling.extraMetrics }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ $own.autoscaling.scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: {{ $own.autoscaling.scaleDownSeconds }}}]
{{- end }}
{{- end }}
