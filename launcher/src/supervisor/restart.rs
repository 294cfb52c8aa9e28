//! Whether a failed job starts again, and on what.

use super::fleet::Fleet;
use crate::layout::counted;

pub(super) struct Policy {
    pub max_restarts: u32,
    pub shrink_to: Option<u32>,
    /// The instances that a restart cannot do without, unless `shrink_to` is set.
    pub needed: u32,
}

impl Policy {
    /// Leaves out what has failed, which is an instance on each of `failed_on`, or says why the job
    /// cannot restart.
    pub fn prepare(
        &self,
        fleet: &mut Fleet,
        restarts_so_far: u32,
        failed_on: &[usize],
    ) -> Result<(), String> {
        if restarts_so_far >= self.max_restarts {
            return Err(format!(
                "giving up after {} (--max-restarts)",
                counted(restarts_so_far, "restart")
            ));
        }
        if self.shrink_to.is_some() {
            failed_on
                .iter()
                .for_each(|&host| fleet.leave_out_an_instance(host));
        }
        match (fleet.layout(None).instances(), self.shrink_to) {
            (left, None) if left < self.needed => {
                Err("cannot restart without a node, unless --min-instances allows it".into())
            }
            (left, Some(least)) if left < least => Err(format!(
                "cannot restart: {} would be left, below the minimum of {least} (--min-instances)",
                counted(left, "instance")
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervisor::fleet::Presence;

    fn after(
        shrink_to: Option<u32>,
        restarts: u32,
        failed_on: &[usize],
        lost: &[usize],
    ) -> Option<Vec<u32>> {
        let policy = Policy {
            max_restarts: 2,
            shrink_to,
            needed: 5,
        };
        let mut fleet = Fleet::new(&[2, 2, 1]);
        lost.iter()
            .for_each(|&host| fleet.set(host, Presence::Gone));
        policy.prepare(&mut fleet, restarts, failed_on).ok()?;
        Some(fleet.layout(Some(8)).per_host)
    }

    #[test]
    fn without_a_minimum_everything_starts_again_until_the_restarts_run_out() {
        assert_eq!(after(None, 1, &[0], &[]), Some(vec![2, 2, 1]));
        assert_eq!(after(None, 2, &[0], &[]), None);
        assert_eq!(after(None, 0, &[], &[1]), None);
    }

    #[test]
    fn what_failed_is_left_out_down_to_the_minimum() {
        assert_eq!(after(Some(2), 0, &[1], &[]), Some(vec![2, 1, 1]));
        assert_eq!(after(Some(2), 0, &[0], &[0]), Some(vec![0, 2, 1]));
        assert_eq!(after(Some(2), 0, &[2], &[0]), Some(vec![0, 2, 0]));
        assert_eq!(after(Some(2), 0, &[], &[0, 1]), None);
    }
}
