//! Compiles the code in the README and in docs/. The behaviour tests are in tests/behaviour.

pub mod manual;

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*
    };
}

pages! {
    readme: "README.md",
    first_operator: "docs/first-operator.md",
    primaries: "docs/primaries.md",
    dependents: "docs/dependents.md",
    mixed_kinds: "docs/mixed-kinds.md",
    several_owners: "docs/several-owners.md",
    other_clusters: "docs/other-clusters.md",
    security: "docs/security.md",
    lifecycle: "docs/lifecycle.md",
    stateful: "docs/stateful.md",
    api_changes: "docs/api-changes.md",
    testing: "docs/testing.md",
    deploying: "docs/deploying.md",
    coming_from: "docs/coming-from.md",
}
