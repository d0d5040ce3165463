{{- range $role := list "api" "worker" }}
{{- $own := get $.Values $role }}
{{- $settings := deepCopy $.Values.settings }}
{{- /* `merge` would take a 0 for a missing value. */}}
{{- range $name, $value := $own.settings }}
{{- $_ := set $settings $name $value }}
{{- end }}
{{- /* A pod that outgrows its volume is evicted, so the worker ends its largest child well before that. */}}
{{- if and (eq $role "worker") (not (hasKey $settings "TOOLWAY_MAX_CHILDREN_DISK_BYTES")) }}
{{- $bytes := include "toolway.bytes" $own.scratchSize | mulf 0.75 | int64 }}
{{- $_ := set $settings "TOOLWAY_MAX_CHILDREN_DISK_BYTES" (max $bytes 1048576) }}
{{- end }}
{{- if gt (int $own.replicas.min) (int $own.replicas.max) }}
{{- fail (printf "%s.replicas.min is greater than %s.replicas.max" $role $role) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolway.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- /* Beside an autoscaler, a number here would undo its work at each upgrade. */}}
  {{- if eq (int $own.replicas.min) (int $own.replicas.max) }}
  replicas: {{ $own.replicas.min }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "toolway.component" (list $ $role) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolway.component" (list $ $role) | nindent 8 }}
      annotations:
        {{- /* A node reads its files only when it starts. */}}
        checksum/files: {{ list $.Values.templates $.Values.egressCa | toJson | sha256sum | quote }}
        {{- with $own.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "toolway.pod" (list $ $own) | nindent 6 }}
      serviceAccountName: {{ include "toolway.name" $ }}
      {{- /* After these two, closing sessions and flushing take up to 15 s. 5 s are to spare. */}}
      terminationGracePeriodSeconds: {{ add $settings.TOOLWAY_DRAIN_DELAY_SECONDS $settings.TOOLWAY_SHUTDOWN_SECONDS 20 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "toolway.component" (list $ $role) | nindent 14 }}
        {{- end }}
      containers:
        - {{ include "toolway.container" (list $ $own) | indent 10 | trim }}
          args: [serve, --role, {{ $role }}]
          env:
            {{- include "toolway.env" (list $ $settings) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: internal, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 45
          {{- /* Not /readyz: a restart does not bring Postgres back, and it resets sessions. */}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: files, mountPath: /etc/toolway, readOnly: true}
            {{- with $.Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: {{ $own.scratchSize }}}
        - name: files
          configMap: {name: {{ include "toolway.name" $ }}}
        {{- with $.Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
