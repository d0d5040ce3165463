{{/* The rules for DNS and for the named peers of networkPolicy. It takes (list $ names). */}}
{{- define "toolway.egressToPeers" -}}
{{- $policy := (first .).Values.networkPolicy -}}
{{- /* A rule without peers would allow everyone, so it is left out. */ -}}
{{- with $policy.dns }}
- to: {{ toJson . }}
  ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
{{- end }}
{{- range last . }}
{{- $peer := get $policy . }}
{{- if $peer.to }}
- to: {{ toJson $peer.to }}
  ports:
    {{- range $peer.ports }}
    - {protocol: TCP, port: {{ . }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The addresses that the egress guard takes for public: its ranges are in core/egress/src/public.rs. */}}
{{- define "toolway.egressToPublic" -}}
- to:
    - ipBlock:
        cidr: 0.0.0.0/0
        except:
          - 0.0.0.0/8
          - 10.0.0.0/8
          - 100.64.0.0/10
          - 127.0.0.0/8
          - 168.63.129.16/32
          - 169.254.0.0/16
          - 172.16.0.0/12
          - 192.0.0.0/24
          - 192.0.2.0/24
          - 192.88.99.0/24
          - 192.168.0.0/16
          - 198.18.0.0/15
          - 198.51.100.0/24
          - 203.0.113.0/24
          - 224.0.0.0/3
          {{- range .Values.networkPolicy.closedRanges }}
          {{- if not (contains ":" .) }}
          - {{ quote . }}
          {{- end }}
          {{- end }}
    - ipBlock:
        cidr: 2000::/3
        except:
          - 2001::/23
          - 2001:db8::/32
          - 2002::/16
          - 3fff::/20
          {{- range .Values.networkPolicy.closedRanges }}
          {{- if contains ":" . }}
          - {{ quote . }}
          {{- end }}
          {{- end }}
{{- end }}
