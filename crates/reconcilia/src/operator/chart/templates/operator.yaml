{{- /* Picks the objects in files/operator.json that go with the values, and makes them for each namespace. */ -}}
{{- $home := include "reconcilia.home" . -}}
{{- $file := .Files.Get "files/operator.json" | replace "placeholder-for-home" $home | fromJson -}}
{{- $watched := .Values.watchNamespaces | default list | uniq | sortAlpha -}}
{{- $targets := .Values.targetNamespaces | default list | uniq | sortAlpha -}}
{{- $watchedChoice := include "reconcilia.choice" (dict "list" $watched "home" $home) -}}
{{- $targetsChoice := include "reconcilia.choice" (dict "list" $targets "home" $home) -}}
{{- $variant := printf "watched=%s targets=%s sharding=%t" $watchedChoice $targetsChoice .Values.sharding | get $file.variants -}}
{{- with $variant.refusal }}{{ fail . }}{{ end -}}
{{- $placeholders := dict "placeholder-for-watched" (without $watched $home) "placeholder-for-target" (without $targets $home) -}}

{{- $objects := dict -}}
{{- range $position := $variant.objects -}}
  {{- $model := index $file.objects (int $position) -}}
  {{- $place := $model.metadata.namespace | default "" -}}
  {{- $_ := unset $model.metadata "namespace" -}}
  {{- $text := toJson $model -}}
  {{- range $placeholder, $names := $placeholders -}}
    {{- $text = include "reconcilia.expand" (dict "text" $text "placeholder" $placeholder "names" $names) -}}
  {{- end -}}
  {{- range $namespace := get $placeholders $place | default (list $place) -}}
    {{- $object := fromJson $text -}}
    {{- with $namespace }}{{ $_ := set $object.metadata "namespace" . }}{{ end -}}
    {{- $key := list $object.kind $namespace $object.metadata.name | join "/" -}}
    {{- /* A namespace that is both watched and a target has one Role. */ -}}
    {{- if and $object.rules (hasKey $objects $key) -}}
      {{- $_ := set $object "rules" (concat (get $objects $key).rules $object.rules | uniq) -}}
    {{- end -}}
    {{- $_ := set $objects $key $object -}}
  {{- end -}}
{{- end -}}

{{- range $object := $objects }}
{{- if eq $object.kind "Deployment" }}{{ include "reconcilia.adjust" (dict "deployment" $object "values" $.Values) }}{{ end }}
---
{{ toYaml $object }}
{{ end }}
