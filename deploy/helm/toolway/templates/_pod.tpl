{{/* What every pod's spec has. It takes (list $ theComponentsValues). */}}
{{- define "toolway.pod" -}}
automountServiceAccountToken: false
{{- /* The links of a Service named toolway would be TOOLWAY_* variables. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $field }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has. It takes the same. */}}
{{- define "toolway.container" -}}
{{- $root := first . -}}
{{- $own := (last .).image | default dict -}}
{{- $tag := $own.tag | default $root.Values.image.tag | default $root.Chart.AppVersion -}}
name: toolway
image: {{ printf "%s:%s" ($own.repository | default $root.Values.image.repository) $tag | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources:
  {{- toYaml (last .).resources | nindent 2 }}
{{- end }}

{{/* A quantity, such as 8Gi, in bytes. */}}
{{- define "toolway.bytes" -}}
{{- $text := kindIs "string" . | ternary . (toJson .) -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[A-Za-z]*$" $text)) | int64 -}}
{{- end }}
