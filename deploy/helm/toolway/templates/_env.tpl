{{/* A node's variables. It takes (list $ theRolesSettings). */}}
{{- define "toolway.env" -}}
{{- $values := (first .).Values -}}
{{- $isV6 := eq $values.ipFamily "IPv6" -}}
{{- /* These come first, since $(NAME) sees only the variables above it. */ -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- /* Every address and not just the pod's, since port-forward dials loopback. */}}
- name: TOOLWAY_LISTEN
  value: "{{ $isV6 | ternary "[::]" "0.0.0.0" }}:8080"
- name: TOOLWAY_INTERNAL_LISTEN
  value: "{{ $isV6 | ternary "[::]" "0.0.0.0" }}:8081"
- name: TOOLWAY_ADVERTISE_URL
  value: "http://{{ $isV6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:8081"
{{- if $values.templates }}
- name: TOOLWAY_TEMPLATES
  value: /etc/toolway/templates.toml
{{- end }}
{{- if $values.egressCa }}
- name: TOOLWAY_EGRESS_CA
  value: /etc/toolway/egress-ca.pem
{{- end }}
{{- if and $values.ingress.enabled (not (last .).TOOLWAY_PUBLIC_URL) }}
- name: TOOLWAY_PUBLIC_URL
  value: "https://{{ $values.ingress.host }}"
{{- end }}
{{- range $name, $value := last . }}
- name: {{ $name }}
  {{- /* Helm would print a large number with an exponent. */}}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- range list "DATABASE_URL" "TOOLWAY_ADMIN_TOKEN" "TOOLWAY_MASTER_KEY" }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ quote $values.secret.name }}, key: {{ . }}}}
{{- end }}
{{- range list "REDIS_URL" "TOOLWAY_PREVIOUS_MASTER_KEY" "TOOLWAY_EGRESS_PROXY" "OTEL_EXPORTER_OTLP_HEADERS" }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ quote $values.secret.name }}, key: {{ . }}, optional: true}}
{{- end }}
{{- end }}
