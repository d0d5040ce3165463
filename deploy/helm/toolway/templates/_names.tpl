{{/* Short enough to leave room for the longest suffix within 63 characters. */}}
{{- define "toolway.name" -}}
{{- $name := contains "toolway" .Release.Name | ternary .Release.Name (printf "%s-toolway" .Release.Name) -}}
{{- $name | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "toolway.release" -}}
app.kubernetes.io/name: toolway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "toolway.labels" -}}
{{ include "toolway.release" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The labels that pick one component's pods. It takes (list $ component). */}}
{{- define "toolway.component" -}}
{{ include "toolway.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A selector of API nodes and workers. */}}
{{- define "toolway.nodes" -}}
matchLabels:
  {{- include "toolway.release" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [api, worker]}
{{- end }}

{{/* It takes (list $ suffix). */}}
{{- define "toolway.metadata" -}}
{{- $root := first . -}}
name: {{ list (include "toolway.name" $root) (last .) | compact | join "-" }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "toolway.labels" $root | nindent 2 }}
{{- end }}
