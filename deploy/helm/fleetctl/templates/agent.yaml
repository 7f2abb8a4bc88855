{{- $name := include "fleetctl.name" . }}
{{- $own := list . "agent" }}
{{- with .Values.agent }}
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
    spec:
      {{- include "fleetctl.pod" $ | nindent 6 }}
      automountServiceAccountToken: false
      hostPID: {{ .hostPID }}
      {{- if .hostNetwork }}
      hostNetwork: true
      # The coordinator is still found by the name of its service.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with .runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .nodeSelector }}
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
          resources: {{ toJson .resources }}
          volumeMounts:
            - { name: state, mountPath: /var/lib/fleetctl }
            - { name: locks, mountPath: /run/lock/fleetctl }
            - { name: invitation, mountPath: /var/lib/fleetctl-invitation, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # The node's key and its unsent results have to outlast the pod.
        - { name: state, hostPath: { path: /var/lib/fleetctl-kubernetes, type: DirectoryOrCreate } }
        - { name: locks, hostPath: { path: /run/lock/fleetctl, type: DirectoryOrCreate } }
        - { name: invitation, secret: { secretName: {{ $name }}-agent } }
        - { name: tmp, emptyDir: {} }
{{- end }}
