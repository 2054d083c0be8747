{{- $monitoring := .Values.monitoring -}}
{{- range $name, $object := .Files.Get "files/monitoring.json" | replace "placeholder-for-home" (include "reconcilia.home" .) | fromJson }}
{{- if get $monitoring $name }}
{{- $_ := merge $object.metadata.labels ($monitoring.labels | default dict) }}
---
{{ toYaml $object }}
{{ end }}
{{- end }}
