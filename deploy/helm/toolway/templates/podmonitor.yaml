{{- if .Values.podMonitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.scrapers) }}
{{- fail "podMonitor.enabled needs Prometheus in networkPolicy.scrapers" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "toolway.metadata" (list . "") | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- /* The dashboard and the alerts look for job="toolway". */}}
  jobLabel: app.kubernetes.io/name
  selector:
    {{- include "toolway.nodes" . | nindent 4 }}
  podMetricsEndpoints:
    - {port: internal, path: /metrics}
{{- end }}
