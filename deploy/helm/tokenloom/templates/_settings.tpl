{{/*
Checks of a cluster file's tables, and their keys as arguments. A "place" is the start of a key's
name in a message, such as "models.chat.". No message quotes a tenant's keys.
*/}}

{{/*
Takes a place, a table, its known keys, and file-keys.yaml unless it is a tenant's. Gives the table
as JSON without nulls, with one spelling for what a cluster file may write in several ways.
*/}}
{{- define "tokenloom.table" -}}
{{- $where := index . 0 }}
{{- $known := index . 2 }}
{{- $keys := merge (dict "synonyms" dict "refused" dict "choices" dict) (index . 3) }}
{{- if not (kindIs "map" (index . 1)) }}
  {{- fail (printf "%s must be a table" (trimSuffix "." $where)) }}
{{- end }}
{{- $table := dict }}
{{- range $written, $value := index . 1 }}
  {{- $key := lower $written | trimAll "-" | replace "-" "_" }}
  {{- $key = get $keys.synonyms $key | default $key }}
  {{- with get $keys.refused $key }}
    {{- fail (printf "%s%s cannot be used in Kubernetes: %s" $where $written .) }}
  {{- end }}
  {{- if not (has $key $known) }}
    {{- $nearest := include "tokenloom.nearest" (list (lower $written) $known) }}
    {{- fail (printf "%s%s is not a key here; the nearest is %s" $where $written $nearest) }}
  {{- else if hasKey $table $key }}
    {{- fail (printf "%s%s is given twice" $where $key) }}
  {{- else if kindIs "invalid" $value }}
  {{- else if hasKey $keys.choices $key }}
    {{- $choices := get $keys.choices $key }}
    {{- $_ := set $table $key (include "tokenloom.choice" (list $where $key $value $choices)) }}
  {{- else if and (has $key $keys.listsWithCommas) (kindIs "slice" $value) }}
    {{- $_ := set $table $key (join "," $value) }}
  {{- else if and (eq $key "lora") (kindIs "map" $value) }}
    {{- $adapters := list }}
    {{- range $name, $path := $value }}
      {{- $adapters = append $adapters (printf "%s=%v" $name $path) }}
    {{- end }}
    {{- $_ := set $table $key $adapters }}
  {{- else }}
    {{- $_ := set $table $key $value }}
  {{- end }}
{{- end }}
{{- toJson $table }}
{{- end }}

{{/* Takes a place, a key, its value and its choices. Gives the choice that the value means. */}}
{{- define "tokenloom.choice" -}}
{{- $value := toString (index . 2) }}
{{- if kindIs "bool" (index . 2) }}{{ $value = ternary "on" "off" (index . 2) }}{{ end }}
{{- $meant := "" }}
{{- range last . }}
  {{- if eq (replace "_" "-" .) (regexReplaceAll "[_ ]" (lower $value) "-") }}
    {{- $meant = . }}
  {{- end }}
{{- end }}
{{- required (print (first .) (index . 1) " is " (join " or " (last .)) ", not " $value) $meant }}
{{- end }}

{{/* Takes a word and a list. Gives the entry that shares most of its pairs of letters with it. */}}
{{- define "tokenloom.nearest" -}}
{{- $word := printf " %s " (first . | lower) }}
{{- $nearest := "" }}
{{- $best := -1 }}
{{- range $entry := last . }}
  {{- $shared := 0 }}
  {{- range $start := until (int (sub (len $word) 1)) }}
    {{- if contains (substr $start (int (add $start 2)) $word) (printf " %s " $entry) }}
      {{- $shared = add1 $shared }}
    {{- end }}
  {{- end }}
  {{- $score := div (mul $shared 1000) (add (len $word) (len $entry)) }}
  {{- if gt $score $best }}{{ $nearest = $entry }}{{ $best = $score }}{{ end }}
{{- end }}
{{- $nearest }}
{{- end }}

{{/* Takes nothing, a value or a list of values. Gives a JSON list of them as texts. */}}
{{- define "tokenloom.texts" -}}
{{- $texts := list }}
{{- if not (kindIs "invalid" .) }}
  {{- range ternary . (list .) (kindIs "slice" .) }}
    {{- /* toString would write a million as 1e+06. */}}
    {{- $texts = append $texts (ternary . (toJson .) (kindIs "string" .)) }}
  {{- end }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{/*
Takes a place, settings, a process's part of file-keys.yaml, and its `flags` of the values, which
override the settings. Gives a JSON list of arguments.
*/}}
{{- define "tokenloom.args" -}}
{{- $where := index . 0 }}
{{- $keys := index . 2 }}
{{- $given := list }}
{{- range index . 3 }}
  {{- $given = append $given (toString . | splitList "=" | first | replace "_" "-") }}
{{- end }}
{{- $args := list }}
{{- range $key, $value := index . 1 }}
  {{- $flag := replace "_" "-" $key }}
  {{- if or (has (print "--" $flag) $given) (has (print "--no-" $flag) $given) }}
  {{- else if has $key $keys.switch }}
    {{- if not (kindIs "bool" $value) }}
      {{- fail (printf "%s%s is true or false" $where $key) }}
    {{- end }}
    {{- $args = append $args (print (ternary "--" "--no-" $value) $flag) }}
  {{- else if has $key (concat $keys.list $keys.value) }}
    {{- if kindIs "bool" $value }}
      {{- fail (printf "%s%s takes a text or a number" $where $key) }}
    {{- else if and (kindIs "slice" $value) (has $key $keys.value) }}
      {{- fail (printf "%s%s takes one value, not a list" $where $key) }}
    {{- else if and (kindIs "map" $value) (ne $key "chat_template_kwargs") }}
      {{- fail (printf "%s%s cannot be a table" $where $key) }}
    {{- end }}
    {{- range include "tokenloom.texts" $value | fromJsonArray }}
      {{- /* Kubernetes would expand $(NAME), and reads $$ as $. */}}
      {{- $args = append $args (printf "--%s=%s" $flag (replace "$" "$$" .)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{/* Takes the root, the cluster, and router or frontend. Gives a JSON list of its arguments. */}}
{{- define "tokenloom.sharedArgs" -}}
{{- $root := first . }}
{{- $keys := get ($root.Files.Get "file-keys.yaml" | fromYaml) (last .) }}
{{- $flags := (get $root.Values (last .)).flags | default list }}
{{- $args := include "tokenloom.args" (list "" (index . 1).settings $keys $flags) | fromJsonArray }}
{{- toJson (concat $args $flags) }}
{{- end }}

{{/* Takes a place, a table, its keys that count from 1, and those that are numbers from 0. */}}
{{- define "tokenloom.checkNumbers" -}}
{{- range $key, $value := index . 1 }}
  {{- if and (has $key (index $ 2)) (not (regexMatch "^[1-9][0-9]*$" (toJson $value))) }}
    {{- fail (printf "%s%s takes a whole number from 1" (first $) $key) }}
  {{- else if and (has $key (index $ 3)) (not (regexMatch "^[0-9]" (toJson $value))) }}
    {{- fail (printf "%s%s takes a number that is not negative" (first $) $key) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a tenant's name, its table, and the models' names. */}}
{{- define "tokenloom.checkTenant" -}}
{{- $where := printf "tenants.%s." (first .) }}
{{- $tenant := index . 1 }}
{{- if or (eq (first .) "anonymous") (not (regexMatch `^[\w.-]{1,64}$` (first .))) }}
  {{- fail (print "tenants." (first .) ": a name has up to 64 letters, digits and _.-, "
      "and is not anonymous") }}
{{- end }}
{{- include "tokenloom.checkNumbers"
    (list $where $tenant (list "tokens_per_minute" "max_open_requests") (list "weight")) }}
{{- range $key, $value := pick $tenant "keys" "client_keys" "models" }}
  {{- include "tokenloom.checkTexts" (list $where $key $value) }}
{{- end }}
{{- range $key, $value := pick $tenant "operator" "share_cache" }}
  {{- if not (kindIs "bool" $value) }}
    {{- fail (printf "%s%s is true or false" $where $key) }}
  {{- end }}
{{- end }}
{{- range include "tokenloom.texts" $tenant.models | fromJsonArray }}
  {{- if and (last $) (not (has . (last $))) }}
    {{- fail (printf "%smodels has %s, which is no model's own name" $where .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a place, a key, and its value, which must be a text or a list of them. */}}
{{- define "tokenloom.checkTexts" -}}
{{- range ternary (last .) (list (last .)) (kindIs "slice" (last .)) }}
  {{- if not (kindIs "string" .) }}
    {{- fail (printf "%s%s takes a list of texts in quotes" (first $) (index $ 1)) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a place and a model's settings. Fails for a path that a worker's pod does not have. */}}
{{- define "tokenloom.checkPaths" -}}
{{- $where := first . }}
{{- $repo := `^[\w][\w.-]*/[\w][\w.-]*(:.+)?$` }}
{{- $notPaths := dict "source" $repo "draft" $repo "mmproj" "^none$" "chat_template" `^[\w-]+$` }}
{{- range $key, $value := pick
    (last .) "source" "draft" "mmproj" "chat_template" "kv_disk" "lora" }}
  {{- $paths := include "tokenloom.texts" $value | fromJsonArray }}
  {{- if eq $key "lora" }}
    {{- $paths = regexReplaceAll `(^|,)\s*([^=,/]*=)?` (join "," $paths) "," | splitList ","
        | compact }}
  {{- end }}
  {{- range $paths }}
    {{- $isName := and (hasKey $notPaths $key) (regexMatch (get $notPaths $key) .)
        (not (regexMatch `^[^:]*\.gguf(:|$)` .)) }}
    {{- if not (or $isName (hasPrefix "/models/" (clean .))) }}
      {{- fail (print $where $key ": a pod does not have " .
          "; give a path under /models, which is the modelCache volume") }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
