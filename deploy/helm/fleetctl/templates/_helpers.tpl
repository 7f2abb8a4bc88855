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
