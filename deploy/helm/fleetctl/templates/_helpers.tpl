{{- define "fleetctl.name" -}}
{{ ternary .Release.Name (printf "%s-fleetctl" .Release.Name) (contains "fleetctl" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "fleetctl.labels" -}}
app.kubernetes.io/name: fleetctl
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fleetctl.metadata" -}}
name: {{ include "fleetctl.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "fleetctl.labels" . | nindent 2 }}
{{- end }}

{{- define "fleetctl.pod" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext: { runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: { type: RuntimeDefault } }
{{- end }}

{{- define "fleetctl.image" -}}
image: {{ printf "%s:%v" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "fleetctl.confined" -}}
securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
{{- end }}

{{/*
`helm upgrade --reuse-values` leaves out every value that is newer than the install. So each template
has to do without those, and gives their defaults itself.
*/}}

{{- define "fleetctl.gpuAccess" -}}
{{- $access := .Values.agent.gpuAccess | default "runtime" }}
{{- if not (has $access (list "runtime" "nri" "dra")) }}
{{- fail (printf "agent.gpuAccess is %v: give runtime, nri or dra" $access) }}
{{- end }}
{{- $access }}
{{- end }}
