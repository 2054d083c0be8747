//! Adds to a CRD what the runtime's status needs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, CustomResourceDefinitionVersion,
    CustomResourceSubresourceStatus, JSON, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use serde_json::json;

use super::{
    cel::{mentions, unless},
    guards::{guard, is_runtime_condition, rewrite},
};
use crate::runtime::LONGEST_MESSAGE;

/// The strings that the runtime sets in each of its conditions, and the most characters that each can have.
const CONDITION_STRINGS: [(&str, usize); 5] = [
    ("type", "Reconciling".len()),
    ("status", "False".len()),
    ("reason", "Terminating".len()),
    ("message", LONGEST_MESSAGE + 1),
    ("lastTransitionTime", "2000-01-01T00:00:00Z".len()),
];

/// `Ready`, one of `Reconciling` and `Stalled`, and `Paused`.
const MOST_CONDITIONS: i64 = 3;

pub(crate) fn with_conditions(crd: &CustomResourceDefinition) -> CustomResourceDefinition {
    let mut crd = crd.clone();
    crd.spec.versions.iter_mut().for_each(extend_version);
    crd
}

fn extend_version(version: &mut CustomResourceDefinitionVersion) {
    let subresource = &mut version.subresources.get_or_insert_default().status;
    if !subresource.as_ref().is_some_and(|status| status.0.is_object()) {
        *subresource = Some(CustomResourceSubresourceStatus(json!({})));
    }
    let schema = version.schema.get_or_insert_default().open_api_v3_schema.get_or_insert_default();
    let has_rules = has_rules_on_conditions(schema);
    extend_status(property(schema, "status"), has_rules);
    guard(schema);
    extend_columns(version.additional_printer_columns.get_or_insert_default());
}

fn has_rules_on_conditions(root: &JSONSchemaProps) -> bool {
    let status = root.properties.as_ref().and_then(|fields| fields.get("status"));
    let list = status.and_then(|status| status.properties.as_ref()?.get("conditions"));
    let item = match list.and_then(|list| list.items.as_ref()) {
        Some(JSONSchemaPropsOrArray::Schema(item)) => Some(&**item),
        _ => None,
    };
    let rules = |schemas: [Option<&JSONSchemaProps>; 2]| {
        Vec::from_iter(schemas.into_iter().flatten().flat_map(|it| it.x_kubernetes_validations.clone()).flatten())
    };
    rules([Some(root), status]).iter().any(|rule| mentions(&rule.rule, &[".", "conditions"]))
        || !rules([list, item]).is_empty()
}

fn extend_status(status: &mut JSONSchemaProps, has_rules: bool) {
    // The runtime writes a status before the author has, so none of the author's fields can be required.
    status.required = None;
    status.nullable = None;
    status.type_ = Some("object".into());
    // Without this, a new object has no status at all, which kstatus reads as ready.
    status.default = Some(JSON(json!({"observedGeneration": -1})));
    *property(status, "observedGeneration") = scalar("integer", Some("int64"));
    // A schema cannot describe both named fields and a map's values, so those are kept unchecked.
    let values = status.additional_properties.take_if(|values| *values != JSONSchemaPropsOrBool::Bool(true));
    if matches!(values, Some(JSONSchemaPropsOrBool::Schema(_))) {
        status.x_kubernetes_preserve_unknown_fields = Some(true);
    }
    extend_conditions(property(status, "conditions"), has_rules);
}

fn extend_conditions(conditions: &mut JSONSchemaProps, has_rules: bool) {
    let mut condition = match conditions.items.take() {
        Some(JSONSchemaPropsOrArray::Schema(declared)) => declared,
        Some(JSONSchemaPropsOrArray::Schemas(_)) | None => Box::default(),
    };
    let keys = conditions.x_kubernetes_list_map_keys.clone().unwrap_or_default();
    extend_condition(&mut condition, &keys, has_rules);
    conditions.type_ = Some("array".into());
    conditions.items = Some(JSONSchemaPropsOrArray::Schema(condition));
    conditions.min_items.take_if(|least| *least > 1);
    conditions.max_items = conditions.max_items.map(|most| most.max(MOST_CONDITIONS));
    // The server refuses a rule that might have to go through a list without a bound.
    if conditions.max_items.is_some() {
        rewrite(&mut conditions.x_kubernetes_validations, |rule| {
            vec![unless(&format!("self.all(c, {})", is_runtime_condition("c")), rule)]
        });
    }
}

/// The server estimates a rule's cost from the longest strings and the smallest items, so with rules those bounds stay.
fn extend_condition(condition: &mut JSONSchemaProps, keys: &[String], has_rules: bool) {
    condition.type_ = Some("object".into());
    let (declared, mut required) = (condition.required.take().unwrap_or_default(), Vec::new());
    for (name, longest) in CONDITION_STRINGS {
        let field = property(condition, name);
        let mut new = scalar("string", (name == "lastTransitionTime").then_some("date-time"));
        if has_rules && field.type_.as_deref() == Some("string") {
            let of_enum = field.enum_.iter().flatten().filter_map(|value| Some(value.0.as_str()?.len() as i64)).max();
            new.max_length = field.max_length.or(of_enum).map(|most| most.max(longest as i64));
            new.format.take_if(|_| field.format.is_none());
        }
        *field = new;
        let is_bound = has_rules && (name == "type" || declared.iter().any(|required| required == name));
        required.extend((is_bound || keys.iter().any(|key| key == name)).then(|| name.to_owned()));
    }
    condition.required = Some(required).filter(|required| !required.is_empty());
    *property(condition, "observedGeneration") = scalar("integer", Some("int64"));
    rewrite(&mut condition.x_kubernetes_validations, |rule| vec![unless(&is_runtime_condition("self"), rule)]);
}

fn extend_columns(columns: &mut Vec<CustomResourceColumnDefinition>) {
    for (name, type_, path) in [
        ("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#),
        ("Reason", "string", r#".status.conditions[?(@.type=="Ready")].reason"#),
        ("Age", "date", ".metadata.creationTimestamp"),
    ] {
        if !columns.iter().any(|column| column.name == name) {
            columns.push(CustomResourceColumnDefinition {
                name: name.into(),
                type_: type_.into(),
                json_path: path.into(),
                ..Default::default()
            });
        }
    }
}

/// The schema of an object's field, which is added if the author has not declared it.
fn property<'a>(object: &'a mut JSONSchemaProps, name: &str) -> &'a mut JSONSchemaProps {
    object.properties.get_or_insert_default().entry(name.into()).or_default()
}

fn scalar(type_: &str, format: Option<&str>) -> JSONSchemaProps {
    JSONSchemaProps { type_: Some(type_.into()), format: format.map(Into::into), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// What becomes of this version, which is the second of its CRD.
    fn extended(mut version: Value) -> Value {
        version["name"] = json!("v2");
        let mut crd = CustomResourceDefinition::default();
        crd.spec.versions = vec![Default::default(), serde_json::from_value(version).unwrap()];
        json!(with_conditions(&crd).spec.versions[1])
    }

    fn with_status(status: Value) -> Value {
        json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}})
    }

    fn status(version: &mut Value) -> &mut Value {
        &mut version["schema"]["openAPIV3Schema"]["properties"]["status"]
    }

    #[test]
    fn a_bare_version_gets_the_subresource_the_status_and_the_columns() {
        let (text, number) = (json!({"type": "string"}), json!({"type": "integer", "format": "int64"}));
        let fields = json!({
            "type": text, "status": text, "reason": text, "message": text, "observedGeneration": number,
            "lastTransitionTime": {"type": "string", "format": "date-time"},
        });
        let conditions = json!({"type": "array", "items": {"type": "object", "properties": fields}});
        let status = json!({
            "type": "object",
            "default": {"observedGeneration": -1},
            "properties": {"observedGeneration": number, "conditions": conditions},
        });
        let expected = json!({
            "name": "v2", "served": false, "storage": false,
            "subresources": {"status": {}},
            "schema": with_status(status)["schema"],
            "additionalPrinterColumns": [
                {"name": "Ready", "type": "string", "jsonPath": r#".status.conditions[?(@.type=="Ready")].status"#},
                {"name": "Reason", "type": "string", "jsonPath": r#".status.conditions[?(@.type=="Ready")].reason"#},
                {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
            ],
        });
        assert_eq!(extended(json!({})), expected);
    }

    #[test]
    fn what_the_author_declared_stays_but_is_not_required() {
        let text = json!({"type": "string"});
        let condition = json!({"required": ["type"], "properties": {"severity": text, "status": {"enum": ["True"]}}});
        let fields = json!({"url": text, "conditions": {"maxItems": 8, "items": condition}});
        let mut version = with_status(json!({"nullable": true, "required": ["url"], "properties": fields}));
        let scale = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
        let column = json!({"name": "Ready", "type": "integer", "jsonPath": ".status.replicas"});
        version["subresources"] = json!({"scale": scale});
        version["additionalPrinterColumns"] = json!([column]);

        let mut expected = extended(json!({}));
        expected["subresources"]["scale"] = scale;
        expected["additionalPrinterColumns"][0] = column;
        let fields = &mut status(&mut expected)["properties"];
        fields["url"] = text.clone();
        fields["conditions"]["maxItems"] = json!(8);
        fields["conditions"]["items"]["properties"]["severity"] = text;
        assert_eq!(extended(version), expected);
    }

    #[test]
    fn conditions_of_another_shape_are_replaced() {
        for conditions in [json!({"type": "string"}), json!({"type": "array", "items": [{"type": "string"}]})] {
            assert_eq!(extended(with_status(json!({"properties": {"conditions": conditions}}))), extended(json!({})));
        }
    }
}
