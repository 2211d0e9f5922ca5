//! Asks the host whether more flows could help a comm, before any are tried.

use std::mem::{replace, take};
use std::time::Duration;

use crate::protocol::Host;
use crate::protocol::flow::Flows;

/// A flow below 2 Gbit/s cannot be what fills a core, however busy other work keeps that core.
const CPU_BOUND_RATE: f64 = 250e6;
/// Many slower ones can. Their chunks then spend less than this share of their time on the network,
/// and the rest waiting for a thread, at either end. A capped flow's share is near 1.
const NETWORK_BOUND_SHARE: f64 = 0.7;

pub(super) struct Survey<'a, H> {
    pub flows: &'a mut Flows,
    pub host: &'a H,
}

impl<H: Host> Survey<'_, H> {
    pub fn spare_flows(&self) -> isize {
        self.host.spare_flows()
    }

    /// Whether a core with no other to help it, and not the network, holds flows to `rate`.
    pub fn is_cpu_bound(&mut self, rate: f64) -> bool {
        let waits_for_threads = self.network_share().is_some_and(|share| share < NETWORK_BOUND_SHARE);
        self.host.cpu_bound() && (rate >= CPU_BOUND_RATE || waits_for_threads)
    }

    /// Covers the time since the last call.
    fn network_share(&mut self) -> Option<f64> {
        let (mut on_network, mut worked) = (Duration::ZERO, Duration::ZERO);
        for flow in self.flows.iter_mut() {
            let Some(total) = self.host.time_on_network(flow.id) else { continue };
            on_network += total.saturating_sub(replace(&mut flow.outbox.time_on_network, total));
            worked += take(&mut flow.outbox.worked);
        }
        (!worked.is_zero()).then(|| on_network.div_duration_f64(worked))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::flow::Stage;
    use crate::protocol::{FlowId, Time};

    struct Machine {
        saturated: bool,
        network_ms: Option<u64>,
    }

    impl Host for Machine {
        fn silence(&self, _: FlowId) -> Option<Duration> {
            None
        }

        fn time_on_network(&self, _: FlowId) -> Option<Duration> {
            self.network_ms.map(Duration::from_millis)
        }

        fn cpu_bound(&self) -> bool {
            self.saturated
        }

        fn spare_flows(&self) -> isize {
            0
        }
    }

    #[test]
    fn a_slow_flow_is_bound_by_a_busy_core_only_while_its_chunks_wait_off_the_network() {
        let mut flows = Flows::default();
        let id = flows.add(0, Stage::Open, &[0; 32], Time::ZERO);
        let mut after_100_ms_of_work = |saturated, network_ms| {
            flows.get_mut(id).unwrap().outbox.worked += Duration::from_millis(100);
            Survey { flows: &mut flows, host: &Machine { saturated, network_ms } }.is_cpu_bound(30e6)
        };
        assert!(after_100_ms_of_work(true, Some(30)));
        assert!(!after_100_ms_of_work(true, Some(125)));
        assert!(!after_100_ms_of_work(false, Some(130)));
        assert!(!after_100_ms_of_work(true, None));
    }
}
