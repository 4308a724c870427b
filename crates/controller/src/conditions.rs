//! Edits a list of conditions so that it differs only when something has changed.

use capve_api::conditions::{ConditionType, Reason};
use capve_diagnosis::ConditionDetail;
use capve_driver::Report;
use capve_scheduler::Violation;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

pub struct Conditions {
    list: Vec<Condition>,
    generation: Option<i64>,
}

impl Conditions {
    pub fn new(current: Option<Vec<Condition>>, generation: Option<i64>) -> Self {
        Self { list: current.unwrap_or_default(), generation }
    }

    /// The present moment, as precisely as the API server keeps it.
    pub fn now() -> Time {
        Time(jiff::Timestamp::from_second(jiff::Timestamp::now().as_second()).unwrap_or_default())
    }

    /// The condition of type `kind` in a stored list.
    pub fn find(list: &Option<Vec<Condition>>, kind: ConditionType) -> Option<&Condition> {
        list.iter().flatten().find(|condition| condition.type_ == kind.to_string())
    }

    pub fn set_true(&mut self, kind: ConditionType, reason: Reason) {
        self.set(kind, "True", &ConditionDetail::new(reason, ""));
    }

    /// Sets a condition to false. Returns whether its reason or message has changed.
    pub fn set_false(&mut self, kind: ConditionType, detail: &ConditionDetail) -> bool {
        self.set(kind, "False", detail)
    }

    pub fn set_unknown(&mut self, kind: ConditionType, detail: &ConditionDetail) {
        self.set(kind, "Unknown", detail);
    }

    /// Sets a condition to false with `detail`, or to true with none. Returns whether a detail is new.
    pub fn set_unless(&mut self, kind: ConditionType, detail: Option<&ConditionDetail>) -> bool {
        match detail {
            Some(detail) => self.set_false(kind, detail),
            None => {
                self.set_true(kind, Reason::AsExpected);
                false
            }
        }
    }

    pub fn remove(&mut self, kind: ConditionType) {
        self.list.retain(|condition| condition.type_ != kind.to_string());
    }

    pub fn set_paused(&mut self, paused: bool) {
        let (status, reason) =
            if paused { ("True", Reason::Paused) } else { ("False", Reason::NotPaused) };
        self.set(ConditionType::Paused, status, &ConditionDetail::new(reason, ""));
    }

    /// Sets `HighlyAvailable` from a reconcile's `report`, and from the `work_left` that `Reconciled`
    /// shows. Returns the detail, if that is new and `Reconciled` does not have it.
    pub fn set_highly_available(
        &mut self,
        is_wanted: bool,
        report: Option<&Report>,
        work_left: Option<&ConditionDetail>,
    ) -> Option<ConditionDetail> {
        let kind = ConditionType::HighlyAvailable;
        if !is_wanted {
            self.remove(kind);
        } else if let Some(ha_status) = report.and_then(|report| report.ha_status.as_ref()) {
            let limitation = ha_status.as_ref().err().map(ConditionDetail::from);
            if self.set_unless(kind, limitation.as_ref()) {
                return limitation;
            }
        } else if let Some(failure) =
            work_left.filter(|it| it.reason == Reason::HighAvailabilityFailed)
        {
            self.set_false(kind, failure);
        }
        None
    }

    /// Sets `WellPlaced` from what was last `found`, if the VM `is_watched`. Returns the detail, if that is new.
    pub fn set_well_placed(
        &mut self,
        is_watched: bool,
        found: Option<&Result<(), Violation>>,
    ) -> Option<ConditionDetail> {
        if !is_watched {
            self.remove(ConditionType::WellPlaced);
            return None;
        }
        let detail = found?.as_ref().err().map(ConditionDetail::from);
        let is_new = self.set_unless(ConditionType::WellPlaced, detail.as_ref());
        detail.filter(|_| is_new)
    }

    fn set(&mut self, kind: ConditionType, status: &str, detail: &ConditionDetail) -> bool {
        let mut condition = Condition {
            type_: kind.to_string(),
            status: status.to_owned(),
            reason: detail.reason.to_string(),
            message: detail.message.clone(),
            observed_generation: self.generation,
            last_transition_time: Self::now(),
        };
        let Some(current) = self.list.iter_mut().find(|current| current.type_ == condition.type_)
        else {
            self.list.push(condition);
            return true;
        };
        if current.status == status {
            condition.last_transition_time = current.last_transition_time.clone();
        }
        let changed =
            (&current.reason, &current.message) != (&condition.reason, &condition.message);
        *current = condition;
        changed
    }

    pub fn into_list(self) -> Option<Vec<Condition>> {
        Some(self.list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut conditions = Conditions::new(None, Some(1));
        let waiting = ConditionDetail::new(Reason::Provisioning, "a");
        assert!(conditions.set_false(ConditionType::Ready, &waiting));
        let long_ago = Time(jiff::Timestamp::UNIX_EPOCH);
        conditions.list[0].last_transition_time = long_ago.clone();

        assert!(!conditions.set_false(ConditionType::Ready, &waiting));
        assert!(
            conditions
                .set_false(ConditionType::Ready, &ConditionDetail::new(Reason::Provisioning, "b"))
        );
        assert_eq!(conditions.list[0].last_transition_time, long_ago);
        conditions.set_true(ConditionType::Ready, Reason::VMRunning);
        assert_ne!(conditions.list[0].last_transition_time, long_ago);
    }
}
