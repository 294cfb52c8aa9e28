//! Whether a failed job starts again, and on what.

use crate::layout::{Layout, counted};

pub(super) struct Policy {
    pub max_restarts: u32,
    pub shrink_to: Option<u32>,
    pub can_reconnect: bool,
}

pub(super) struct Losses<'a> {
    pub failed_instances: &'a [u32],
    pub lost_hosts: &'a [usize],
}

impl Policy {
    /// The layout to restart on, or why there is none.
    pub fn next_layout(
        &self,
        layout: &Layout,
        restarts_so_far: u32,
        losses: &Losses,
    ) -> Result<Layout, String> {
        if restarts_so_far >= self.max_restarts {
            return Err(format!(
                "giving up after {} (--max-restarts)",
                counted(restarts_so_far, "restart")
            ));
        }
        let mut next = layout.clone();
        let Some(least) = self.shrink_to else {
            let is_whole = losses.lost_hosts.is_empty() || self.can_reconnect;
            return if is_whole {
                Ok(next)
            } else {
                Err("cannot restart without a node, unless --min-instances allows it".into())
            };
        };
        for &instance in losses.failed_instances {
            next.per_host[layout.host_of(instance)] -= 1;
        }
        for &host in losses.lost_hosts {
            next.per_host[host] = 0;
        }
        if next.instances() < least {
            let left = counted(next.instances(), "instance");
            return Err(format!(
                "cannot restart: {left} would be left, below the minimum of {least} (--min-instances)"
            ));
        }
        Ok(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(
        shrink_to: Option<u32>,
        restarts: u32,
        failed_instance: Option<u32>,
        lost_hosts: &[usize],
    ) -> Option<Vec<u32>> {
        let policy = Policy {
            max_restarts: 2,
            shrink_to,
            can_reconnect: true,
        };
        let layout = Layout {
            per_host: vec![2, 2, 1],
            replicas: 8,
        };
        let next = policy
            .next_layout(
                &layout,
                restarts,
                &Losses {
                    failed_instances: failed_instance.as_slice(),
                    lost_hosts,
                },
            )
            .ok()?;
        assert_eq!(next.replicas, 8);
        Some(next.per_host)
    }

    #[test]
    fn without_a_minimum_everything_starts_again_until_the_restarts_run_out() {
        assert_eq!(after(None, 1, Some(0), &[1]), Some(vec![2, 2, 1]));
        assert_eq!(after(None, 2, Some(0), &[]), None);
    }

    #[test]
    fn what_failed_is_left_out_down_to_the_minimum() {
        assert_eq!(after(Some(2), 0, Some(3), &[]), Some(vec![2, 1, 1]));
        assert_eq!(after(Some(2), 0, Some(1), &[0]), Some(vec![0, 2, 1]));
        assert_eq!(after(Some(2), 0, Some(4), &[0]), Some(vec![0, 2, 0]));
        assert_eq!(after(Some(2), 0, None, &[0, 1]), None);
    }
}
