apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolway.metadata" (list . "") | nindent 2 }}
data:
  templates.toml: {{ toJson .Values.templates }}
  egress-ca.pem: {{ toJson .Values.egressCa }}
