//! What each case asks of NCCL and Braid, and the proof in their logs that it happened.

use std::fmt;

use anyhow::{Result, ensure};

use crate::resets;

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Steady,
    Resets,
    /// The buffers that NCCL hands to a plugin are CUDA's pinned memory.
    ZeroCopy,
}

pub struct Case {
    algorithm: &'static str,
    protocol: &'static str,
    pub condition: Condition,
}

impl Case {
    pub fn all() -> impl Iterator<Item = Self> {
        [Condition::Steady, Condition::Resets, Condition::ZeroCopy].into_iter().flat_map(|condition| {
            ["RING", "TREE"].into_iter().flat_map(move |algorithm| {
                ["LL", "LL128", "SIMPLE"].map(|protocol| Self { algorithm, protocol, condition })
            })
        })
    }

    pub fn environment(&self) -> Vec<(&'static str, String)> {
        // Only all-reduce has a tree: with Tree alone, NCCL refuses to all-gather. All-to-all is made of
        // sends and receives, which heed neither setting.
        let mut variables = vec![
            ("NCCL_ALGO", format!("RING;allreduce:{}", self.algorithm)),
            ("NCCL_PROTO", self.protocol.into()),
        ];
        if self.condition == Condition::ZeroCopy {
            // LL's messages are under the usual threshold.
            variables
                .extend([("NCCL_BRAID_ZEROCOPY", "on".into()), ("NCCL_BRAID_ZEROCOPY_MIN", "4K".into())]);
        }
        variables
    }

    /// `logs` holds each rank's output, in order of rank.
    pub fn confirm(&self, logs: &[String]) -> Result<()> {
        for (rank, log) in logs.iter().enumerate() {
            ensure!(log.contains(" via NET/Braid/"), "rank {rank} sent nothing through Braid");
        }
        let choice = format!("-> Algo {} proto {} ", self.algorithm, self.protocol);
        let choices: Vec<_> =
            logs[0].lines().filter(|line| line.contains("AllReduce: ") && line.contains("-> Algo")).collect();
        let obeyed = !choices.is_empty() && choices.iter().all(|line| line.contains(&choice));
        ensure!(obeyed, "NCCL did not run every all-reduce as {} {}", self.algorithm, self.protocol);
        if self.condition == Condition::Resets {
            ensure!(logs.iter().any(|log| log.contains(resets::NOTICE)), "no flow was reset");
        }
        Ok(())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let condition = match self.condition {
            Condition::Steady => "steady",
            Condition::Resets => "resets",
            Condition::ZeroCopy => "zero-copy",
        };
        write!(f, "{}/{}/{condition}", self.algorithm.to_lowercase(), self.protocol.to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logs(network: &str, choice: &str) -> [String; 1] {
        [format!(
            "NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/{network}/0\n\
             NCCL INFO AllReduce: 4 Bytes -> Algo {choice} channel{{Lo..Hi}}={{0..0}}\n\
             NCCL INFO AllGather: 4 Bytes -> Algo RING proto LL channel{{Lo..Hi}}={{0..0}}\n"
        )]
    }

    #[test]
    fn a_case_passes_only_if_it_ran_as_asked() {
        let case = Case { algorithm: "TREE", protocol: "LL", condition: Condition::Steady };
        assert!(case.confirm(&logs("Braid", "TREE proto LL")).is_ok());
        assert!(case.confirm(&logs("Socket", "TREE proto LL")).is_err());
        assert!(case.confirm(&logs("Braid", "RING proto LL")).is_err());
        assert!(case.confirm(&logs("Braid", "TREE proto LL128")).is_err());
        let unharmed = Case { condition: Condition::Resets, ..case };
        assert!(unharmed.confirm(&logs("Braid", "TREE proto LL")).is_err());
    }
}
