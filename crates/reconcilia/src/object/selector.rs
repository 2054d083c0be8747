//! Label selectors, parsed here so that a cache can tell whether one of our own writes belongs in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use kube::core::{Expression, SelectorExt};

use super::{key::check_dns_label, object::Object};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Selector(Vec<Expression>);

impl Selector {
    pub fn equal(key: &str, value: &str) -> Self {
        Self(vec![Expression::Equal(key.into(), value.into())])
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.0.extend_from_slice(&other.0);
        self
    }

    #[cfg(feature = "webhooks")]
    pub fn into_expressions(self) -> Vec<Expression> {
        self.0
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether no object can match both.
    pub fn excludes(&self, other: &Self) -> bool {
        let both = self.clone().and(other).0;
        let can_hold = |key: &str| {
            let about_it = Vec::from_iter(both.iter().filter(|expression| parts(expression).0 == key));
            // No selector can name the last of these values.
            let values = about_it.iter().flat_map(|expression| parts(expression).1).chain(["?"]);
            let labels = values.map(|value| BTreeMap::from([(key.to_owned(), value.to_owned())]));
            labels.chain([BTreeMap::new()]).any(|labels| about_it.iter().all(|expression| expression.matches(&labels)))
        };
        !both.iter().all(|expression| can_hold(parts(expression).0))
    }

    pub fn matches(&self, object: &Object) -> bool {
        self.selects_all() || {
            let labels = &object.meta().labels;
            self.0.iter().all(|expression| expression.matches(labels))
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Expression::to_string).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let terms = text.split(|character| {
            in_set = (in_set || character == '(') && character != ')';
            character == ',' && !in_set
        });
        let parse = |term: &str| {
            expression(term.trim()).ok_or_else(|| {
                format!(
                    "{text:?} is not a label selector at {term:?}; write a=b, a!=b, a, !a, a in (b,c) or a notin (b)"
                )
            })
        };
        terms.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

/// The key of an expression, and the values that it names.
fn parts(expression: &Expression) -> (&str, Vec<&str>) {
    match expression {
        Expression::In(key, values) | Expression::NotIn(key, values) => {
            (key, values.iter().map(String::as_str).collect())
        }
        Expression::Equal(key, value) | Expression::NotEqual(key, value) => (key, vec![value]),
        Expression::Exists(key) | Expression::DoesNotExist(key) => (key, Vec::new()),
    }
}

/// Whether a text is a name with a domain before it, such as `example.com/cleanup`.
pub(crate) fn is_qualified_name(text: &str) -> bool {
    text.contains('/') && !text.contains(char::is_whitespace) && key(text).is_some()
}

fn expression(term: &str) -> Option<Expression> {
    if let Some((head, values)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let (name, operator) = head.trim().split_once(char::is_whitespace)?;
        let values = values.split(',').map(value).collect::<Option<BTreeSet<_>>>()?;
        return match operator.trim() {
            "in" => Some(Expression::In(key(name)?, values)),
            "notin" => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, text)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, value(text)?));
    }
    if let Some((name, text)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Some(Expression::Equal(key(name)?, value(text)?));
    }
    match term.strip_prefix('!') {
        Some(name) => key(name).map(Expression::DoesNotExist),
        None => key(term).map(Expression::Exists),
    }
}

fn key(text: &str) -> Option<String> {
    let text = text.trim();
    let (prefix, name) = text.split_once('/').unwrap_or(("none", text));
    let is_domain = prefix.len() <= 253 && prefix.split('.').all(|part| check_dns_label("", part).is_ok());
    (is_domain && !name.is_empty() && value(name)? == name).then(|| text.into())
}

fn value(text: &str) -> Option<String> {
    let text = text.trim();
    let is_filler = |character| matches!(character, '-' | '_' | '.');
    let allowed = text.chars().all(|character| character.is_ascii_alphanumeric() || is_filler(character));
    (allowed && text.len() <= 63 && text.trim_matches(is_filler) == text).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_exclude_each_other_only_if_no_labels_match_both() {
        let excludes = |a: &str, b: &str| a.parse::<Selector>().unwrap().excludes(&b.parse().unwrap());
        for (a, b) in [("a=1", "a=2"), ("a=1,b=1", "a!=1"), ("a", "!a"), ("a in (1,2)", "a notin (2,1)")] {
            assert!(excludes(a, b) && excludes(b, a), "{a} and {b}");
        }
        for (a, b) in [("", ""), ("a=1", ""), ("a=1", "b=2"), ("a!=1", "a!=2"), ("a", "a!=1"), ("a in (1,2)", "a!=1")] {
            assert!(!excludes(a, b) && !excludes(b, a), "{a} and {b}");
        }
    }

    #[test]
    fn selectors_match_as_the_server_does() {
        let object = Object::parse(r#"{"metadata":{"name":"n","labels":{"a":"1","x.io/b":""}}}"#).unwrap();
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&object);
        for text in ["", "a", "a=1", "a == 1", "c!=1", "!c", "x.io/b=", "a in (1, 2),x.io/b", "c notin (1)"] {
            assert!(matches(text), "{text}");
        }
        for text in ["c", "a=2", "a!=1", "!a", "a in (2,3)", "a notin (1)", "a,c"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_refused() {
        for text in ["a=b c", "=b", "a,", "a in b", "a of (b)", "a=b&watch=1", "A.io/b", "a=-b", "a in (b"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
