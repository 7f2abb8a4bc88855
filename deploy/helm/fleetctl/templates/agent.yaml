{{- $name := include "fleetctl.name" . }}
{{- $own := list . "agent" }}
{{- $access := include "fleetctl.gpuAccess" . }}
{{- with .Values.agent }}
{{- $annotations := deepCopy (.podAnnotations | default dict) }}
{{- if eq $access "nri" }}
{{- $_ := set $annotations "nvidia.cdi.k8s.io/container.agent" "management.nvidia.com/gpu=all" }}
{{- end }}
{{- if eq $access "dra" }}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
spec:
  spec:
    devices:
      requests:
        # With admin access, the cards stay free for jobs.
        - { name: gpus, exactly: { deviceClassName: gpu.nvidia.com, allocationMode: All, adminAccess: true } }
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
spec:
  updateStrategy: { rollingUpdate: { maxUnavailable: 10% } }
  selector:
    matchLabels: {{- include "fleetctl.labels" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fleetctl.labels" $own | nindent 8 }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "fleetctl.pod" $ | nindent 6 }}
      automountServiceAccountToken: false
      hostPID: {{ .hostPID }}
      {{- if .hostNetwork }}
      hostNetwork: true
      # The coordinator is still found by the name of its service.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if and (eq $access "runtime") .runtimeClassName }}
      runtimeClassName: {{ quote .runtimeClassName }}
      {{- end }}
      {{- if eq $access "dra" }}
      resourceClaims: [{ name: gpus, resourceClaimTemplateName: {{ $name }}-agent }]
      {{- end }}
      {{- with .priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .nodeSelector }}
      {{- if dig "leaveForUpgrades" true . }}
      # The GPU Operator takes its own pods off a node by pausing these labels. No one label is there in
      # every version and mode of it. A node without them is not excluded.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- range list "client" "device-plugin" "operator-validator" "dra-validator" }}
                  - { key: nvidia.com/gpu.deploy.{{ . }}, operator: NotIn, values: [paused-for-driver-upgrade, paused-for-mig-change] }
                  {{- end }}
      {{- end }}
      tolerations:
        - { key: fleetctl/hold, operator: Exists }
        - { key: fleetctl/quarantine, operator: Exists }
        {{- range .tolerations }}
        - {{ toJson . }}
        {{- end }}
      initContainers:
        # The kubelet makes a host's folders for root.
        - name: folders
          {{- include "fleetctl.image" $ | nindent 10 }}
          command: [sh, -c, "chown -hR 65532:65532 /state && chmod 1777 /locks"]
          env: [{ name: NVIDIA_VISIBLE_DEVICES, value: void }]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER] }
          volumeMounts: [{ name: state, mountPath: /state }, { name: locks, mountPath: /locks }]
      containers:
        # It requests no GPU: that would take one from jobs, and a sick one is never handed out.
        - name: agent
          {{- include "fleetctl.image" $ | nindent 10 }}
          {{- if .privileged }}
          securityContext: { privileged: true, runAsNonRoot: false, runAsUser: 0, readOnlyRootFilesystem: true }
          {{- else }}
          {{- include "fleetctl.confined" $ | nindent 10 }}
          {{- end }}
          args: {{ concat (list "agent" "--log-format=json") .args | toJson }}
          env:
            - { name: FLEETCTL_NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: FLEETCTL_COORDINATOR, value: {{ $name }}-coordinator }
            - { name: FLEETCTL_INVITATION, value: /var/lib/fleetctl-invitation }
            {{- with .listenPorts }}
            - { name: FLEETCTL_LISTEN_PORTS, value: {{ quote . }} }
            {{- end }}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          startupProbe: { exec: { command: [fleetctl, health, --for=container] }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { exec: { command: [fleetctl, health, --for=container] }, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 4 }
          {{- $resources := deepCopy (.resources | default dict) }}
          {{- if eq $access "dra" }}
          {{- $_ := set $resources "claims" (list (dict "name" "gpus")) }}
          {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - { name: state, mountPath: /var/lib/fleetctl }
            - { name: locks, mountPath: /run/lock/fleetctl }
            - { name: invitation, mountPath: /var/lib/fleetctl-invitation, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- range .volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        # The node's key and its unsent results have to outlast the pod.
        - { name: state, hostPath: { path: /var/lib/fleetctl-kubernetes, type: DirectoryOrCreate } }
        - { name: locks, hostPath: { path: /run/lock/fleetctl, type: DirectoryOrCreate } }
        - { name: invitation, secret: { secretName: {{ $name }}-agent } }
        - { name: tmp, emptyDir: {} }
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
