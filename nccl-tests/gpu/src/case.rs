//! What each case asks of NCCL and Braid, and the proof in their logs that it happened.

use std::fmt;

use anyhow::{Result, bail, ensure};

use crate::resets;

/// What Braid logs when the kernel first takes, or refuses, a zero-copy send.
const PINNED: &str = "the kernel has pinned the pages of a send";
const REFUSED: &str = "a zero-copy send was refused";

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
            let all_reduces = ["RING", "TREE"].into_iter().flat_map(move |algorithm| {
                ["LL", "LL128", "SIMPLE"].map(|protocol| Self { algorithm, protocol, condition })
            });
            all_reduces.chain([Self { algorithm: "PAT", protocol: "SIMPLE", condition }])
        })
    }

    /// The one collective whose algorithm the case chooses, as NCCL's log names it.
    fn collective(&self) -> &'static str {
        if self.algorithm == "PAT" { "AllGather" } else { "AllReduce" }
    }

    pub fn environment(&self) -> Vec<(&'static str, String)> {
        // NCCL refuses a collective that lacks the algorithm. All-to-all is made of sends and
        // receives, which heed neither setting.
        let mut variables = vec![
            ("NCCL_ALGO", format!("RING;{}:{}", self.collective().to_lowercase(), self.algorithm)),
            ("NCCL_PROTO", self.protocol.into()),
        ];
        if self.condition == Condition::ZeroCopy {
            variables.push(("NCCL_BRAID_ZEROCOPY", "on".into()));
        }
        variables
    }

    /// `logs` holds each rank's output, in order of rank. Returns a remark on what happened.
    pub fn confirm(&self, logs: &[String]) -> Result<String> {
        for (rank, log) in logs.iter().enumerate() {
            ensure!(log.contains(" via NET/Braid/"), "rank {rank} sent nothing through Braid");
        }
        let choice = format!("-> Algo {} proto {} ", self.algorithm, self.protocol);
        let collective = format!("{}: ", self.collective());
        let choices: Vec<_> =
            logs[0].lines().filter(|line| line.contains(&collective) && line.contains("-> Algo")).collect();
        let obeyed = !choices.is_empty() && choices.iter().all(|line| line.contains(&choice));
        ensure!(
            obeyed,
            "NCCL did not run every {} as {} {}",
            self.collective(),
            self.algorithm,
            self.protocol
        );
        if self.condition == Condition::Resets {
            ensure!(logs.iter().any(|log| log.contains(resets::NOTICE)), "no flow was reset");
        }
        if self.condition != Condition::ZeroCopy {
            return Ok(String::new());
        }
        let said =
            |text| logs.iter().flat_map(|log| log.lines()).find_map(|line| Some(&line[line.find(text)?..]));
        match (said(PINNED), said(REFUSED)) {
            (Some(_), None) => Ok(": the kernel took CUDA's pinned memory for zero-copy".into()),
            (Some(_), Some(refusal)) => Ok(format!(": zero-copy was used, but {refusal}")),
            (None, Some(refusal)) => Ok(format!(": NO ZERO-COPY: {refusal}")),
            (None, None) if self.protocol == "LL" => {
                Ok(": LL's messages are at most 64 KiB, and always copied".into())
            }
            (None, None) => bail!("Braid never tried zero-copy"),
        }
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
    fn zero_copy_is_proved_or_said_to_be_refused() {
        let case = Case { algorithm: "RING", protocol: "SIMPLE", condition: Condition::ZeroCopy };
        let remark = |said| case.confirm(&logs("Braid", "RING proto SIMPLE").map(|log| log + said));
        assert!(remark("").is_err());
        assert!(remark(PINNED).unwrap().contains("took CUDA's pinned memory"));
        assert!(remark(REFUSED).unwrap().contains("NO ZERO-COPY"));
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
