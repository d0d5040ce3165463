apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "toolway.metadata" (list . "") | nindent 2 }}
automountServiceAccountToken: false
