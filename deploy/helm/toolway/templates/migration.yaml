{{- /* A hook runs before the release's other objects exist, so it uses neither the ServiceAccount nor the ConfigMap. */ -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "toolway.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    {{- /* One that failed stays, for its log. */}}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 4
  activeDeadlineSeconds: {{ int .Values.migration.deadlineSeconds }}
  template:
    metadata:
      labels:
        {{- include "toolway.component" (list . "migrate") | nindent 8 }}
      {{- with .Values.migration.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "toolway.pod" (list . .Values.migration) | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "toolway.container" (list . .Values.migration) | indent 10 | trim }}
          args: [migrate]
          env:
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secret.name }}, key: {{ quote .Values.secret.migrationKey }}}
          {{- with .Values.extraVolumeMounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with .Values.extraVolumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if .Values.networkPolicy.enabled }}
---
{{- /* Also a hook, or the Job could not reach Postgres in a namespace that denies by default. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolway.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  podSelector:
    matchLabels:
      {{- include "toolway.component" (list . "migrate") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    {{- include "toolway.egressToPeers" (list . (list "postgres")) | trim | nindent 4 }}
{{- end }}
