//! Timers that outlive the process. The primary records how far each has come, and the calendar says what is owed.

use std::time::Duration;

use jiff::Timestamp;

use super::{period::Period, settings::TimerSpec};
use crate::{
    apply::{Pass, Recorded},
    ownership::TickRecord,
};

/// When such a timer ticks next. One that has no record begins one, so that its first tick cannot be lost either.
pub(super) async fn next_tick(
    pass: &Pass,
    timer: &TimerSpec,
    period: &Period,
    deadline: Duration,
    now: Timestamp,
) -> anyhow::Result<Period> {
    if period.date_after(now, now).is_none() {
        return Ok(Period::never());
    }
    let mut record = Recorded::<TickRecord>::read(pass, &timer.name)?;
    let ticked = record.value.unwrap_or(TickRecord { through: now, due: None });
    record.write(ticked).await?;
    let owed = period.latest_date(ticked.through, now, deadline);
    if let Some(missed) = period.date_after(ticked.through, ticked.through).filter(|due| *due <= now && owed.is_none())
    {
        pass.notify("TickMissed", &format!("timer {}: the tick of {missed:.0} has passed its deadline", timer.name));
    }
    Ok(owed.or_else(|| period.date_after(ticked.through, now.max(ticked.through))).map_or(Period::never(), Period::at))
}
