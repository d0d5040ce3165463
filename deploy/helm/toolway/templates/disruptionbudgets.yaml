{{- range $role := list "api" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolway.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- /* Unlike minAvailable, it lets a machine be drained when there is one replica. */}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "toolway.component" (list $ $role) | nindent 6 }}
{{- end }}
