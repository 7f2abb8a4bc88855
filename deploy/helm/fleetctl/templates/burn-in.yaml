{{- $name := include "fleetctl.name" . }}
{{- $own := list . "burn-in" }}
{{- if .Values.burnIn.schedule }}
{{- $args := .Values.burnIn.args | default list }}
{{- /* The flag cannot be given twice, nor to a run that shares nodes or tests the network. */}}
{{- $rulesItOut := regexMatch `(?i)--when-idle|--share-node|--devices[= ]\S*(network|all)` (join " " $args) }}
{{- if and (dig "whenIdle" true .Values.burnIn) (not $rulesItOut) }}
{{- $args = append $args "--when-idle" }}
{{- with .Values.burnIn.maxWait }}
{{- $args = append $args (printf "--max-wait=%v" .) }}
{{- end }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "fleetctl.metadata" $own | nindent 2 }}
spec:
  schedule: {{ quote .Values.burnIn.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A finding fails the job, and is no reason to load the fleet again.
      backoffLimit: 0
      template:
        metadata:
          labels: {{- include "fleetctl.labels" $own | nindent 12 }}
        spec:
          {{- include "fleetctl.pod" . | nindent 10 }}
          automountServiceAccountToken: false
          restartPolicy: Never
          containers:
            - name: burn-in
              {{- include "fleetctl.image" . | nindent 14 }}
              {{- include "fleetctl.confined" . | nindent 14 }}
              command: [sh, -c, 'fleetctl login && exec fleetctl burn-in --yes "$@"', sh]
              args: {{ toJson $args }}
              env:
                - { name: FLEETCTL_COORDINATOR, value: {{ $name }}-coordinator }
                - { name: FLEETCTL_INVITATION, value: /var/lib/fleetctl-invitation }
                - { name: NVIDIA_VISIBLE_DEVICES, value: void }
              volumeMounts:
                - { name: home, mountPath: /var/lib/fleetctl }
                - { name: invitation, mountPath: /var/lib/fleetctl-invitation, readOnly: true }
          volumes:
            - { name: home, emptyDir: {} }
            - { name: invitation, secret: { secretName: {{ $name }}-burn-in } }
{{- end }}
