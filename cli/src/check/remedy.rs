//! Words a remedy for where the check runs: on a host, in a container or in a pod.

use nix::unistd::{AccessFlags, access};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Host,
    /// `/proc/sys` is read-only.
    Container,
    Pod,
}

fn place() -> Place {
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        Place::Pod
    } else if access("/proc/sys/net/ipv4/tcp_sack", AccessFlags::W_OK) == Err(nix::Error::EROFS) {
        Place::Container
    } else {
        Place::Host
    }
}

pub fn sysctls(settings: &[(impl AsRef<str>, &str)]) -> String {
    let list: Vec<_> = settings.iter().map(|(name, value)| format!("{}='{value}'", name.as_ref())).collect();
    let all = list.join(" ");
    match place() {
        Place::Host => format!("sysctl -w {all}"),
        Place::Container => format!(
            "start the container with --sysctl {}; on the host's network, set it on the host",
            list.join(" --sysctl ")
        ),
        Place::Pod => format!(
            "set {all} in the pod's securityContext.sysctls, if the kubelet allows it (allowedUnsafeSysctls), or \
             from a privileged init container; with hostNetwork, set it in the node pool's configuration"
        ),
    }
}

/// `option` is that of `ulimit`, and `name` that of a container's `--ulimit`.
pub fn limit(option: &str, name: &str, in_a_pod: &str) -> String {
    match place() {
        Place::Pod => in_a_pod.into(),
        _ => format!("ulimit {option}; in a container, --ulimit {name}"),
    }
}
