{{- /* They are not in crds/, which Helm never upgrades. An annotation keeps them when the release goes. */ -}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/crds.yaml" | replace "placeholder-for-home" (include "reconcilia.home" . | quote) }}
{{- end }}
