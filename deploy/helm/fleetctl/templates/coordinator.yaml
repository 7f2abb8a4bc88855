{{- $name := include "fleetctl.name" . }}
{{- $own := list . "coordinator" }}
{{- with .Values.coordinator }}
{{- if and (gt (int .replicas) 1) (not .databaseSecret) }}
{{- fail "a second coordinator needs PostgreSQL: set coordinator.databaseSecret" }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
spec:
  selector: {{- include "fleetctl.labels" $own | nindent 4 }}
  ports:
    - { name: grpc, port: 7411 }
    {{- if .web }}
    - { name: web, port: 7412 }
    {{- end }}
{{- if not .databaseSecret }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
  # It holds the CA and every card's history.
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: {{ .storage.size | quote }} } }
  {{- with .storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  # A new one is not ready until the old one has gone, so an update cannot roll.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "fleetctl.labels" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fleetctl.labels" $own | nindent 8 }}
      {{- with .podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "fleetctl.pod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-coordinator
      {{- with .priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .nodeSelector }}
      # It alone removes these, so it must be able to start where they are.
      tolerations:
        - { key: fleetctl/hold, operator: Exists }
        - { key: fleetctl/quarantine, operator: Exists }
        {{- range .tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: coordinator
          {{- include "fleetctl.image" $ | nindent 10 }}
          {{- include "fleetctl.confined" $ | nindent 10 }}
          args:
            - coordinator
            - --log-format=json
            - --scheduler=kubernetes
            # YAML reads a bare on or off as true or false.
            - --quarantine={{ toString .quarantine | replace "true" "on" | replace "false" "off" }}
            - --max-quarantined={{ .maxQuarantinedPercent }}
            - --invite=agent=secret:{{ $name }}-agent
            {{- if $.Values.burnIn.schedule }}
            - --invite=operator=secret:{{ $name }}-burn-in
            {{- end }}
            {{- if .web }}
            - --web=0.0.0.0:7412
            {{- end }}
            {{- with .rejoinAfter }}
            - {{ printf "--rejoin-after=%v" . | quote }}
            {{- end }}
            {{- $rolling := $.Values.rolling | default dict }}
            {{- if $rolling.suite }}
            - {{ printf "--rolling=%v" $rolling.suite | quote }}
            {{- range $setting := list "every" "parallel" "hours" "nodes" "duration" "devices" "insist" }}
            {{- with get $rolling $setting }}
            {{- /* A list will do for a value that has commas, which --set cannot take bare. */}}
            - {{ printf "--rolling-%s=%s" $setting (join "," .) | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: FLEETCTL_COORDINATOR, value: "unix:/var/lib/fleetctl/data/socket" }
            - { name: NVIDIA_VISIBLE_DEVICES, value: void }
            {{- range $variable, $secret := dict "FLEETCTL_DATABASE" .databaseSecret "FLEETCTL_WEBHOOK" .webhookSecret }}
            {{- if $secret }}
            - { name: {{ $variable }}, valueFrom: { secretKeyRef: { name: {{ quote $secret }}, key: url } } }
            {{- end }}
            {{- end }}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{ name: grpc, containerPort: 7411 }]
          # Only the active one listens.
          readinessProbe: { tcpSocket: { port: grpc }, periodSeconds: 3 }
          {{- if not .databaseSecret }}
          startupProbe: { tcpSocket: { port: grpc }, periodSeconds: 5, failureThreshold: 120 }
          livenessProbe: { exec: { command: [fleetctl, runs, --limit=1] }, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 4 }
          {{- end }}
          resources: {{ toJson .resources }}
          volumeMounts:
            - { name: store, mountPath: /var/lib/fleetctl }
            - { name: tmp, mountPath: /tmp }
            {{- range .volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- if .databaseSecret }}
        - { name: store, emptyDir: {} }
        {{- else }}
        - { name: store, persistentVolumeClaim: { claimName: {{ $name }}-coordinator } }
        {{- end }}
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
