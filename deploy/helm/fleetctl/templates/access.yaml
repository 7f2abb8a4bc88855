{{- $name := include "fleetctl.name" . }}
{{- $own := list . "coordinator" }}
{{- $invited := ternary (list "agent") (list "agent" "burn-in") (empty .Values.burnIn.schedule) }}
{{- range $invited }}
# The coordinator fills it with a token and its CA's pin.
apiVersion: v1
kind: Secret
metadata: {{- include "fleetctl.metadata" (list $ .) | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [patch]
    resourceNames:
      {{- range $invited }}
      - {{ $name }}-{{ . }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-coordinator }
subjects: [{ kind: ServiceAccount, name: {{ $name }}-coordinator, namespace: {{ quote .Release.Namespace }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
rules:
  # To taint a node, and to see whether a job has its cards.
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, patch] }
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  # To tell a pod's claim on a GPU from one for monitoring, or for another device.
  - { apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ .Release.Namespace }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}-coordinator, namespace: {{ quote .Release.Namespace }} }]
