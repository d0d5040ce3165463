{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $role := list "api" "worker" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolway.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "toolway.component" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            {{- include "toolway.nodes" $ | nindent 12 }}
        {{- range $policy.scrapers }}
        - {{ toJson . }}
        {{- end }}
      ports: [{protocol: TCP, port: 8081}]
    {{- /* A worker's public port has only the probes, and no policy stops the kubelet. */}}
    {{- $callers := concat $policy.clients ($.Values.ingress.enabled | ternary $policy.ingressController list) }}
    {{- if and $callers (eq $role "api") }}
    - from: {{ toJson $callers }}
      ports: [{protocol: TCP, port: 8080}]
    {{- end }}
  egress:
    - to:
        - podSelector:
            {{- include "toolway.nodes" $ | nindent 12 }}
      ports: [{protocol: TCP, port: 8081}]
    {{- include "toolway.egressToPeers" (list $ (list "postgres" "redis" "otlp")) | trim | nindent 4 }}
    {{- if $policy.public }}
    {{- include "toolway.egressToPublic" $ | nindent 4 }}
    {{- end }}
    {{- with $policy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
