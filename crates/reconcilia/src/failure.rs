//! Errors that say when to try again, and the calls that turn an author's panic into one.

use std::{any::Any, fmt, panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;

use crate::environment::Environment;

/// Marks an error so that it is not retried with the usual backoff.
///
/// ```
/// # use reconcilia::Retry;
/// fn port(text: &str) -> anyhow::Result<u16> {
///     text.parse().map_err(Retry::never)
/// }
/// ```
#[derive(Debug)]
pub struct Retry {
    when: When,
    error: anyhow::Error,
}

impl Retry {
    /// A permanent error. The primary is `Stalled`, and is not tried again until something triggers it.
    pub fn never(error: impl Into<anyhow::Error>) -> anyhow::Error {
        Self { when: When::Never, error: error.into() }.into()
    }

    /// An error that is tried again after `delay`.
    pub fn after(delay: Duration, error: impl Into<anyhow::Error>) -> anyhow::Error {
        Self { when: When::After(delay), error: error.into() }.into()
    }

    /// What we knew was out of date. That is nobody's fault, so the work starts over and nothing is reported.
    pub(crate) fn stale(what: impl fmt::Display) -> anyhow::Error {
        Self { when: When::Stale, error: anyhow::anyhow!("{what}") }.into()
    }
}

impl fmt::Display for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.error)
    }
}

impl std::error::Error for Retry {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

/// When to try again. Of several errors, the least decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum When {
    Stale,
    Backoff,
    After(Duration),
    Never,
}

/// An error, reduced to what is reported and when to try again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Failure {
    pub message: String,
    pub when: When,
}

impl Failure {
    pub fn of(error: &anyhow::Error) -> Self {
        let marked = error.chain().find_map(|cause| cause.downcast_ref::<Retry>());
        Self { message: describe(error), when: marked.map_or(When::Backoff, |retry| retry.when) }
    }

    pub fn into_error(self) -> anyhow::Error {
        Retry { when: self.when, error: anyhow::Error::msg(self.message) }.into()
    }

    /// This failure and another as one.
    pub fn and(mut self, other: Self) -> Self {
        self.message.extend(["; ", &other.message]);
        Self { when: self.when.min(other.when), ..self }
    }

    /// All of `failures` as one, or `None` if there are none.
    pub fn join(failures: impl IntoIterator<Item = Self>) -> Option<Self> {
        failures.into_iter().reduce(Self::and)
    }
}

pub(crate) const CURE_FOR_DENIAL: &str =
    "(apply the output of `manifests` again; `Operator::permit` adds the verbs that handlers need)";

/// Whether a refusal is RBAC's. Quotas, admission and terminating namespaces answer 403 too.
pub(crate) fn is_denial(code: u16, message: &str) -> bool {
    code == 403 && message.contains("is forbidden: User \"")
}

/// The causes on one line. kube's error for a refusal says all three times, once as a dump of its fields.
fn describe(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        let cause = cause.downcast_ref::<Retry>().map_or(cause, |retry| &*retry.error);
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            let is_denied = is_denial(status.code, &status.message);
            causes.push(if is_denied { format!("{status} {CURE_FOR_DENIAL}") } else { status.to_string() });
            break;
        }
        causes.push(cause.to_string());
    }
    causes.join(": ")
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::of(&error)
    }
}

/// At most so many bytes of a message, and an ellipsis if it had more.
pub(crate) fn shorten(text: &str, most: usize) -> String {
    if text.len() <= most { text.into() } else { format!("{}…", &text[..text.floor_char_boundary(most)]) }
}

/// The same, but the ellipsis comes before the last few words.
pub(crate) fn abridge(text: &str, most: usize) -> String {
    const END: usize = 40;
    if text.len() <= most {
        return text.into();
    }
    shorten(text, most.saturating_sub(END)) + &text[text.ceil_char_boundary(text.len() - END.min(most))..]
}

/// Calls the author's code, and turns its panic into an error.
pub(crate) fn guarded<T>(call: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| Err(panicked(&*panic)))
}

/// Awaits the author's code, and turns its panic into an error.
pub(crate) async fn guarded_async<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    AssertUnwindSafe(call).catch_unwind().await.unwrap_or_else(|panic| Err(panicked(&*panic)))
}

fn panicked(panic: &(dyn Any + Send)) -> anyhow::Error {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    anyhow::anyhow!("panicked: {}", text.unwrap_or("no message"))
}

/// A delay that doubles with each attempt.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub most: Duration,
}

impl Backoff {
    /// The wait after `failures` failures in a row, up to a fifth shorter so that retries spread out.
    pub fn after(self, failures: u32, environment: &Environment) -> Duration {
        let full = self.first.saturating_mul(1 << failures.saturating_sub(1).min(30)).min(self.most);
        full.saturating_sub(environment.jitter(full / 5))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_mark_survives_added_context() {
        let failure = Failure::of(&Retry::never(anyhow!("root").context("middle")).context("outer"));
        assert_eq!(failure, Failure { message: "outer: middle: root".into(), when: When::Never });
    }

    #[test]
    fn a_refusal_from_kube_is_told_once() {
        let refusal = || kube::Error::Api(kube::core::Status::failure("not for you", "Forbidden").boxed());
        for error in [refusal().into(), Retry::never(refusal())] {
            assert_eq!(Failure::of(&error.context("counting")).message, "counting: not for you: Forbidden");
        }
    }

    #[test]
    fn errors_together_are_permanent_only_if_each_is() {
        let when = |errors: [anyhow::Error; 2]| Failure::join(errors.map(Failure::from)).unwrap().when;
        assert_eq!(when([Retry::never(anyhow!("a")), anyhow!("b")]), When::Backoff);
        assert_eq!(when([Retry::never(anyhow!("a")), Retry::never(anyhow!("b"))]), When::Never);
    }

    #[test]
    fn backoff_doubles_up_to_its_bound() {
        let backoff = Backoff { first: Duration::from_millis(50), most: Duration::from_secs(300) };
        let environment = Environment::seeded(0);
        for (failures, millis) in [(1, 50), (2, 100), (5, 800), (14, 300_000), (u32::MAX, 300_000)] {
            assert!(
                (millis * 4 / 5..=millis).contains(&backoff.after(failures, &environment).as_millis()),
                "{failures}"
            );
        }
    }
}
