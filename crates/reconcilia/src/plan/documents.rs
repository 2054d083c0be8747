//! Reads a text of objects as kubectl does, and remembers the line of each field.

mod limits;
mod lines;

use serde_json::{Value, json};

pub(crate) use self::{
    limits::{Limit, MOST_BYTES},
    lines::Lines,
};
use self::{
    limits::{check_json, check_yaml, options},
    lines::lines_of,
};

/// One object. It has a `kind` and an `apiVersion`.
pub(crate) struct Document {
    pub value: Value,
    /// It counts from 1, and passes over empty documents. The items of a List have the number of that.
    pub number: usize,
    pub lines: Lines,
}

/// Why a text cannot be read. It never quotes the text, which may hold a Secret.
#[derive(Debug)]
pub(crate) struct Flaw {
    pub document: usize,
    pub line: u64,
    pub why: String,
}

impl Flaw {
    /// kubectl cuts a text into documents at the lines that start with `---`.
    fn at(text: &str, line: u64, why: impl ToString) -> Self {
        let (mut document, mut has_content) = (1, false);
        for line in text.lines().take(line as usize) {
            if line.starts_with("---") {
                document += usize::from(std::mem::take(&mut has_content));
            } else {
                has_content |= !line.trim_start().starts_with('#') && !line.trim().is_empty();
            }
        }
        Self { document, line, why: why.to_string() }
    }
}

pub(crate) fn parse(text: &str) -> Result<Vec<Document>, Flaw> {
    if text.len() > MOST_BYTES {
        return Err(Flaw::at(text, 1, Limit::Bytes));
    }
    let may_be_json = text.trim_start().starts_with('{');
    if may_be_json {
        check_json(text).map_err(|(line, limit)| Flaw::at(text, line as u64, limit))?;
    }
    let parsed = match may_be_json.then(|| json(text)) {
        Some(Ok(parsed)) => parsed,
        // The syntax that has come further is the one that was meant.
        Some(Err(flaw)) => yaml(text).map_err(|of_yaml| if of_yaml.line > flaw.line { of_yaml } else { flaw })?,
        None => yaml(text)?,
    };
    let mut documents = Vec::new();
    for ((value, lines), number) in parsed.into_iter().filter(|(value, _)| !value.is_null()).zip(1..) {
        unwrap_lists(Document { value, number, lines }, &mut documents)?;
    }
    Ok(documents)
}

/// One or more JSON values, back to back.
fn json(text: &str) -> Result<Vec<(Value, Lines)>, Flaw> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut parsed, mut start, mut lines_before) = (Vec::new(), 0, 0);
    while let Some(value) = stream.next() {
        let document = parsed.len() + 1;
        let value = value.map_err(|error| Flaw { document, line: error.line() as u64, why: error.to_string() })?;
        let own_text = &text[start..stream.byte_offset()];
        let mut lines = lines_of(own_text).into_iter().next().unwrap_or_default();
        lines.shift(lines_before);
        parsed.push((value, lines));
        lines_before += own_text.matches('\n').count() as u64;
        start = stream.byte_offset();
    }
    Ok(parsed)
}

fn yaml(text: &str) -> Result<Vec<(Value, Lines)>, Flaw> {
    check_yaml(text).map_err(|(line, limit)| Flaw::at(text, line as u64, limit))?;
    let values: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options())
        .map_err(|error| Flaw::at(text, error.location().map_or(1, |place| place.line()), explain(&error)))?;
    Ok(values.into_iter().zip(lines_of(text).into_iter().chain(std::iter::repeat_with(Lines::default))).collect())
}

/// The parser puts what it quotes in backticks. Even a tag may be the start of a password that lacks its quotes.
fn explain(error: &serde_saphyr::Error) -> String {
    let message = error.without_snippet().to_string();
    match message.split_once('`') {
        Some((cause, _)) => format!("{}; a text that could be read otherwise needs quotes", cause.trim_end()),
        None => message,
    }
}

fn unwrap_lists(mut document: Document, all: &mut Vec<Document>) -> Result<(), Flaw> {
    let flaw = |why: String| Flaw { document: document.number, line: document.lines.of(""), why };
    let kind = document.value["kind"].as_str().ok_or_else(|| flaw("this is not an object with a kind".into()))?;
    let api_version = document.value["apiVersion"].clone();
    let Some(item_kind) = kind.strip_suffix("List").filter(|_| document.value.get("items").is_some()) else {
        api_version.as_str().ok_or_else(|| flaw(format!("this {kind} has no apiVersion")))?;
        all.push(document);
        return Ok(());
    };
    if !matches!(document.value["items"], Value::Array(_) | Value::Null) {
        return Err(flaw(format!("the items of this {kind} are not a list")));
    }
    let item_kind = json!((!item_kind.is_empty()).then_some(item_kind));
    let items = document.value["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let places = document.lines.into_items().chain(std::iter::repeat_with(Lines::default));
    for (mut value, lines) in items.into_iter().zip(places).filter(|(value, _)| !value.is_null()) {
        // The server leaves both out of the items of a list such as a RoleList.
        if value.is_object() && value["kind"].is_null() && value["apiVersion"].is_null() {
            (value["kind"], value["apiVersion"]) = (item_kind.clone(), api_version.clone());
        }
        unwrap_lists(Document { value, number: document.number, lines }, all)?;
    }
    Ok(())
}
