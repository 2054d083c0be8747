//! The little that is read and written of CEL, the language of a CRD's validation rules.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool, ValidationRule,
};
use serde_json::Value;

const RESERVED: [&str; 21] = [
    "as",
    "break",
    "const",
    "continue",
    "else",
    "false",
    "for",
    "function",
    "if",
    "import",
    "in",
    "let",
    "loop",
    "namespace",
    "null",
    "package",
    "return",
    "true",
    "var",
    "void",
    "while",
];

/// The words and the single signs of a rule, without its strings and comments.
pub(super) fn tokens(rule: &str) -> Vec<&str> {
    let is_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let (mut tokens, mut rest) = (Vec::new(), rule.trim_start());
    while let Some(first) = rest.chars().next() {
        let length = if rest.starts_with("//") {
            rest.find('\n').unwrap_or(rest.len())
        } else if let Some(quote) = ["'''", "\"\"\"", "'", "\""].into_iter().find(|quote| rest.starts_with(quote)) {
            string_length(rest, quote, matches!(tokens.last(), Some(&"r" | &"R")))
        } else {
            let word = rest.find(|character| !is_word(character)).unwrap_or(rest.len());
            tokens.push_mut(&rest[..word.max(first.len_utf8())]).len()
        };
        rest = rest[length..].trim_start();
    }
    tokens
}

fn string_length(text: &str, quote: &str, is_raw: bool) -> usize {
    let mut characters = text.char_indices().skip(quote.len());
    while let Some((at, character)) = characters.next() {
        if text[at..].starts_with(quote) {
            return at + quote.len();
        } else if character == '\\' && !is_raw {
            characters.next();
        }
    }
    text.len()
}

/// Whether a rule has these tokens in a row. `.?` counts as `.`.
pub(super) fn mentions(rule: &str, wanted: &[&str]) -> bool {
    let mut tokens = tokens(rule);
    tokens.dedup_by(|next, previous| (*previous, *next) == (".", "?"));
    tokens.windows(wanted.len()).any(|run| run == wanted)
}

/// The name of a field in a rule, if it can have one.
pub(super) fn escape(field: &str) -> Option<String> {
    if RESERVED.contains(&field) {
        return Some(format!("__{field}__"));
    }
    let is_allowed = field.chars().all(|character| character.is_ascii_alphanumeric() || "_.-/".contains(character));
    let signs = [("__", "__underscores__"), (".", "__dot__"), ("-", "__dash__"), ("/", "__slash__")];
    (is_allowed && field.starts_with(|first: char| !first.is_ascii_digit()))
        .then(|| signs.iter().fold(field.to_owned(), |name, (sign, word)| name.replace(sign, word)))
}

/// A rule cannot name a field whose type is unknown, or a list or a map of such values.
fn is_visible(schema: &JSONSchemaProps) -> bool {
    match (&schema.items, &schema.additional_properties) {
        (Some(JSONSchemaPropsOrArray::Schema(inner)), _) | (_, Some(JSONSchemaPropsOrBool::Schema(inner))) => {
            is_visible(inner)
        }
        _ => schema.type_.is_some() || schema.x_kubernetes_int_or_string == Some(true),
    }
}

/// One test for each field of the object at `path`: that it holds nothing but what the server fills in.
///
/// `filled` is the object's own default. A field that no rule can name gets no test.
pub(super) fn unset_fields<'a>(
    path: &str,
    fields: impl Iterator<Item = (&'a String, &'a JSONSchemaProps)>,
    filled: &Value,
) -> Vec<String> {
    let test = |(name, schema): (&String, &JSONSchemaProps)| {
        let path = format!("{path}.{}", escape(name)?);
        Some(match default_of(schema, &filled[name]) {
            Some(default) => format!("(!has({path}) || {})", has_value(&path, schema, &default)),
            None => format!("!has({path})"),
        })
    };
    fields.filter(|(_, schema)| is_visible(schema)).filter_map(test).collect()
}

/// What the server fills in for a field, given what its parent's default has for it.
pub(super) fn default_of(schema: &JSONSchemaProps, inherited: &Value) -> Option<Value> {
    [Some(inherited), schema.default.as_ref().map(|default| &default.0)]
        .into_iter()
        .flatten()
        .find(|value| !value.is_null())
        .cloned()
}

/// A test that `path` has this value. Lists and maps are compared by size, which costs the same for any size.
pub(super) fn has_value(path: &str, schema: &JSONSchemaProps, value: &Value) -> String {
    match (value, schema.format.as_deref()) {
        (Value::Array(items), _) => format!("size({path}) == {}", items.len()),
        (Value::Object(map), _) if matches!(schema.additional_properties, Some(JSONSchemaPropsOrBool::Schema(_))) => {
            format!("size({path}) == {}", map.len())
        }
        (Value::Object(_), _) => {
            let tests = unset_fields(path, schema.properties.iter().flatten(), value);
            if tests.is_empty() { "true".into() } else { tests.join(" && ") }
        }
        (Value::String(_), Some("date-time")) => format!("{path} == timestamp({value})"),
        (Value::String(date), Some("date")) => format!("{path} == timestamp(\"{date}T00:00:00Z\")"),
        (Value::String(_), Some("duration")) => format!("{path} == duration({value})"),
        (Value::String(base64), Some("byte")) => {
            format!("size({path}) == {}", base64.trim_end_matches('=').len() * 3 / 4)
        }
        (Value::Number(number), _) if schema.type_.as_deref() == Some("number") => {
            format!("{path} == {:?}", number.as_f64().unwrap_or_default())
        }
        _ => format!("{path} == {value}"),
    }
}

/// The same rule, which also passes where `exemption` holds. A refusal still quotes what the author wrote.
pub(super) fn unless(exemption: &str, rule: &ValidationRule) -> ValidationRule {
    let text = rule.rule.trim();
    let end_of_comment = if text.contains("//") { "\n" } else { "" };
    let quoted = || format!("failed rule: {}", Vec::from_iter(text.split_whitespace()).join(" "));
    ValidationRule {
        rule: format!("{exemption} || ({text}{end_of_comment})"),
        message: rule.message.clone().or_else(|| Some(quoted())),
        ..rule.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_and_comments_mention_nothing() {
        let rule = r#"self.?a == 'it\'s oldSelf' && self.b.matches(r"é\") // oldSelf"#;
        assert!(mentions(rule, &["self", ".", "a"]) && mentions(rule, &["matches", "(", "r", ")"]));
        assert!(!mentions(rule, &["oldSelf"]) && !mentions("'unclosed oldSelf", &["oldSelf"]));
    }

    #[test]
    fn a_field_is_named_as_the_server_escapes_it() {
        assert_eq!(escape("namespace").unwrap(), "__namespace__");
        assert_eq!(escape("a-b__c").unwrap(), "a__dash__b__underscores__c");
        assert_eq!([escape("1a"), escape("a b"), escape("")], [None, None, None]);
    }
}
