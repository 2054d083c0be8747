//! What an author has declared about webhooks and versions.

use super::admission::Admission;
use crate::{conversion::Conversion, object::Kind};

#[derive(Default)]
pub(in crate::operator) struct DeclaredWebhooks {
    pub admissions: Vec<Admission>,
    pub conversions: Vec<Conversion>,
    pub stored: Vec<Kind>,
    /// Whether somebody else serves the conversions, as the test kit does.
    pub leaves_conversion: bool,
}
