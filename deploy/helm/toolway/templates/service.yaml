{{- /* Nodes reach each other by pod address, so neither the workers nor the internal port have a Service. */ -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolway.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    {{- include "toolway.component" (list . "api") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http, appProtocol: http}
