use serde_json::{Value, json};

use super::narrowings;
use crate::plan::from_yaml;

fn of_field(old: &str, new: &str) -> Vec<String> {
    let around = |field: &str| json!({"type": "object", "properties": {"a": from_yaml::<Value>(field).unwrap()}});
    narrowings(&around(old), &around(new))
}

#[test]
fn each_narrowing_is_named_and_its_reverse_is_none() {
    let cases = [
        ("{type: number}", "{type: integer}", "a changes its type from number to integer"),
        (
            "{x-kubernetes-int-or-string: true, anyOf: [{type: integer}, {type: string}]}",
            "{type: string}",
            "a changes its type from integer or string to string",
        ),
        ("{x-kubernetes-preserve-unknown-fields: true}", "{type: string}", "a changes its type from any to string"),
        ("{type: string, nullable: true}", "{type: string}", "a can no longer be null"),
        ("{type: string}", "{type: string, enum: [x]}", r#"a is now limited to ["x"]"#),
        ("{type: string, enum: [x, z]}", "{type: string, enum: [x]}", r#"a no longer allows "z""#),
        ("{type: string}", "{type: string, pattern: ^x}", r#"a must now match "^x""#),
        ("{type: string}", "{type: string, format: date}", r#"a must now have the format "date""#),
        ("{type: number, format: double}", "{type: number, format: float}", r#"a must now have the format "float""#),
        (
            "{type: integer, format: int64, minimum: 0}",
            "{type: integer, format: uint32}",
            "a must now be at most 4294967295",
        ),
        ("{type: integer, format: int32}", "{type: integer, format: int32, minimum: 1}", "a must now be at least 1"),
        ("{type: number, minimum: 0}", "{type: number, minimum: 0, exclusiveMinimum: true}", "a must now be above 0"),
        (
            "{type: number, maximum: 1.5}",
            "{type: number, maximum: 1.5, exclusiveMaximum: true}",
            "a must now be below 1.5",
        ),
        ("{type: integer, multipleOf: 2}", "{type: integer, multipleOf: 4}", "a must now be a multiple of 4"),
        ("{type: string, maxLength: 9}", "{type: string, maxLength: 8}", "a must now have at most 8 characters"),
        ("{type: array}", "{type: array, minItems: 2}", "a must now have at least 2 items"),
        (
            "{type: string}",
            "{type: string, x-kubernetes-validations: [{rule: self == oldSelf}]}",
            r#"a must now pass the rule "self == oldSelf""#,
        ),
        (
            "{type: object, oneOf: [{required: [b]}, {required: [c]}]}",
            "{type: object, oneOf: [{required: [b]}]}",
            "a must now pass another `oneOf`",
        ),
        ("{type: object}", "{type: object, allOf: [{required: [b]}]}", "a must now pass another `allOf`"),
        (
            "{type: array, items: {type: object, properties: {b: {type: string}}}}",
            "{type: array, items: {type: object}}",
            "a[].b is removed",
        ),
        (
            "{type: object, properties: {b: {type: string}}}",
            "{type: object, properties: {b: {type: string}}, required: [b]}",
            "a.b is now required",
        ),
        ("{type: integer, default: 1}", "{type: integer}", "a no longer has the default 1"),
        (
            "{type: object, additionalProperties: {type: number}}",
            "{type: object, additionalProperties: {type: integer}}",
            "a.* changes its type from number to integer",
        ),
        ("{type: object, x-kubernetes-preserve-unknown-fields: true}", "{type: object}", "a.* is removed"),
        (
            "{type: object, x-kubernetes-preserve-unknown-fields: true}",
            "{type: object, x-kubernetes-preserve-unknown-fields: true, properties: {b: {type: string}}}",
            "a.b changes its type from any to string",
        ),
    ];
    for (wide, narrow, expected) in cases {
        assert_eq!(of_field(wide, narrow), [expected]);
        for (old, new) in [(narrow, wide), (wide, wide), (narrow, narrow)] {
            assert_eq!(of_field(old, new), [""; 0], "from {old} to {new}");
        }
    }
}

#[test]
fn another_way_to_merge_counts_in_either_direction() {
    let (atomic, set) = ("{type: array}", "{type: array, x-kubernetes-list-type: set}");
    assert_eq!([of_field(atomic, set), of_field(set, atomic)], [["a has another x-kubernetes-list-type"]; 2]);
    assert_eq!(of_field(atomic, "{type: array, x-kubernetes-list-type: atomic}"), [""; 0]);
}

#[test]
fn what_the_server_fills_in_or_keeps_breaks_nothing() {
    let additions = [
        "{type: object, properties: {b: {type: string, default: x}}, required: [b]}",
        "{type: object, properties: {b: {type: object, properties: {c: {type: string}}, required: [c]}}}",
    ];
    additions.iter().for_each(|new| assert_eq!(of_field("{type: object}", new), [""; 0]));
    assert_eq!(of_field("{type: number, minimum: 1.0, description: b}", "{type: number, minimum: 1}"), [""; 0]);
    let declared =
        json!({"type": "object", "properties": {"kind": {"type": "string"}, "metadata": {"type": "object"}}});
    assert_eq!(narrowings(&declared, &json!({"type": "object"})), [""; 0]);
    let mut bounded = declared.clone();
    bounded["properties"]["metadata"]["properties"] = json!({"name": {"type": "string", "maxLength": 9}});
    assert_eq!(narrowings(&declared, &bounded), ["metadata.name must now have at most 9 characters"]);
}
