//! What `braid check` predicts, beside what NVIDIA's libnccl then does with the same files and variables.
//!
//! `NCCL_RELEASES` lists the releases to try, from the referee's cache.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use braid_testkit::network::Host;
use common::{BRAID, Outcome, command, fixture, plugin_library, run};
use regex::Regex;
use tempfile::TempDir;

/// One release of NCCL, on a host with `lo`, a dead `ib0`, `docker0`, `virbr0` and `eth0`.
struct Site {
    release: String,
    library: PathBuf,
    folder: TempDir,
    hosts: [Host; 2],
}

/// The bootstrap's interface and whether Braid is used, or `None` if NCCL fails.
type Choice = Option<(String, bool)>;

fn referee(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../nccl-tests/referee").join(file)
}

fn sites() -> Vec<Site> {
    let Some(usual) = common::namespaces().and_then(|()| common::libnccl()) else { return Vec::new() };
    let releases = std::env::var("NCCL_RELEASES").unwrap_or("2.30.7".into());
    let site = |release: &str| {
        let library = usual.with_file_name(format!("libnccl-{release}.so"));
        common::needs("the referee's copy of NCCL", library.exists().then(|| Site::new(release, library)))
    };
    releases.split_whitespace().filter_map(site).collect()
}

fn capture(pattern: &str, text: &str) -> Option<String> {
    Some(Regex::new(pattern).unwrap().captures(text)?[1].into())
}

impl Site {
    fn new(release: &str, library: PathBuf) -> Self {
        let (folder, hosts) = (TempDir::new().unwrap(), [(); 2].map(|()| Host::new().unwrap()));
        for (subnet, link) in ["ib0", "docker0", "virbr0", "eth0"].into_iter().enumerate() {
            hosts[0].cable(link, &hosts[1], link, 1500).unwrap();
            hosts[0].bring_up(link, [format!("10.77.{subnet}.1/24")]).unwrap();
            if link != "ib0" {
                hosts[1].bring_up(link, []).unwrap();
                hosts[0].wait_for_carrier(link).unwrap();
            }
        }
        let compile = |flags: &str, source| {
            run(command("cc", flags).arg(source).arg("-I").arg(referee("")).arg("-ldl").current_dir(&folder))
                .passed()
        };
        compile("-o init", fixture("init.c"));
        compile("-shared -fPIC -Wl,-soname,libnvidia-ml.so.1 -o nvml.so", referee("nvml.c"));
        let path = |name| folder.path().join(name);
        std::os::unix::fs::symlink(plugin_library(), path("libnccl-net-braid.so")).unwrap();
        fs::write(path("passwd"), format!("root:x:0:0::{}:/bin/sh\n", folder.path().display())).unwrap();
        fs::create_dir(path("elsewhere")).unwrap();
        Self { release: release.into(), library, folder, hosts }
    }

    /// Runs a command line with `.nccl.conf` in root's home, and these variables.
    fn run(&self, line: &str, file: &[u8], variables: &[(&str, &str)]) -> Outcome {
        fs::write(self.folder.path().join(".nccl.conf"), file).unwrap();
        let mut shell = command("sh", "-c");
        shell
            .arg(format!("mount --bind passwd /etc/passwd && exec {line}"))
            .arg(BRAID)
            .current_dir(&self.folder);
        shell.envs(["HOME", "LD_LIBRARY_PATH"].map(|name| (name, self.folder.path())));
        shell.env("REF_LIBNCCL", &self.library).env("REF_SYMBOLS", self.library.with_extension("symbols"));
        shell.env("REF_NVML", "./nvml.so").env("NCCL_TOPO_FILE", referee("topology.xml"));
        let features = ["CUMEM", "CUMEM_HOST", "NVLS", "RAS"];
        shell.envs(features.map(|feature| (format!("NCCL_{feature}_ENABLE"), "0")));
        shell.envs([
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_DEBUG", "INFO"),
            ("NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP"),
        ]);
        self.hosts[0].place(&mut shell).unwrap();
        run(shell.envs(variables.to_vec()))
    }

    fn nccl(&self, launcher: &str, file: &[u8], variables: &[(&str, &str)]) -> Choice {
        let log = self.run(&format!("{launcher} ./init"), file, variables).passed().out;
        let found = |pattern| capture(pattern, &log).unwrap_or_else(|| panic!("no {pattern} in {log}"));
        (found(r"\nresult (\d+)") == "0")
            .then(|| (found(r"Bootstrap ?: Using (\w+):"), found(r"Using network (\w+)") == "Braid"))
    }

    fn braid(&self, subcommand: &str) -> String {
        format!(r#""$0" {subcommand} --nccl {} --plugin libnccl-net-braid.so"#, self.release)
    }

    /// Asserts that the check foresees NCCL's choice, and passes exactly if that joins hosts by Braid.
    fn assert_foresees(&self, file: &[u8], variables: &[(&str, &str)]) {
        let check = self.run(&self.braid("check"), file, variables);
        let interface = capture(r"bootstrap will take (\w+)", &check.out)
            .filter(|_| !check.out.contains("NCCL will fail"));
        let foreseen = interface.map(|name| (name, capture(r"(ok +NCCL will use)", &check.out).is_some()));
        let chosen = self.nccl("", file, variables);
        let case = format!(
            "NCCL {}, {:?}, {variables:?}:\n{}",
            self.release,
            String::from_utf8_lossy(file),
            check.out
        );
        assert_eq!(foreseen, chosen, "{case}");
        let is_cut_off = |name: &str| ["lo", "ib0"].contains(&name);
        match chosen {
            Some((name, true)) if !is_cut_off(&name) => assert_eq!(check.code, Some(0), "{case}"),
            // It has then not been asked for Braid, or has not heard.
            Some((name, false)) if !is_cut_off(&name) => {}
            _ => assert_eq!(check.code, Some(1), "{case}"),
        }
    }
}

const BRAID_ON_ETH0: &str = "NCCL_NET_PLUGIN=braid\nNCCL_NET=Braid\nNCCL_SOCKET_IFNAME=eth0\n";

#[test]
fn the_bootstrap_s_interface_is_foreseen() {
    for site in sites() {
        for line in [
            "",
            "NCCL_SOCKET_IFNAME=^docker0",
            "NCCL_SOCKET_IFNAME=^lo,ib,docker,virbr",
            "NCCL_SOCKET_IFNAME=^lo, ib, docker",
            "NCCL_SOCKET_IFNAME=eth0, eth1 # fast",
            "NCCL_SOCKET_IFNAME=eth0 ",
            "NCCL_SOCKET_IFNAME=\"eth0\"",
            "NCCL_SOCKET_IFNAME=eth0\nNCCL_SOCKET_IFNAME=absent",
            "NCCL_SOCKET_IFNAME=eth0\nNCCL_SOCKET_FAMILY=\"AF_INET\"",
            "NCCL_SOCKET_IFNAME=eth0\nNCCL_COMM_ID=",
            "NCCL_COMM_ID=10.77.3.1:29500 ",
        ] {
            site.assert_foresees(format!("NCCL_NET_PLUGIN=braid\n{line}\n").as_bytes(), &[]);
        }
    }
}

#[test]
fn the_transport_is_foreseen_however_the_file_is_typed() {
    let changed = |from, to| BRAID_ON_ETH0.replace(from, to).into_bytes();
    for site in sites() {
        for file in [
            changed("Braid", "bRAID"),
            changed("\n", "\r\n"),
            changed("=Braid", "=Braid # ours"),
            changed("=Braid", "="),
            changed("=braid", "='braid'"),
            changed("=braid", "=./libnccl-net-braid.so"),
            changed("=braid", "=libnccl-net-braid.so"),
            changed("=braid", "=absent,braid"),
            changed("NCCL_NET_PLUGIN", "\u{feff}NCCL_NET_PLUGIN"),
            changed("NCCL_NET_PLUGIN", "export NCCL_NET_PLUGIN"),
            changed("NCCL_NET=", "  # NCCL_NET="),
            changed("\n", "\r"),
            BRAID_ON_ETH0.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            site.assert_foresees(&file, &[("NCCL_SOCKET_IFNAME", "eth0")]);
        }
    }
}

#[test]
fn the_file_that_is_read_is_foreseen() {
    for site in sites() {
        fs::write(site.folder.path().join("elsewhere/.nccl.conf"), BRAID_ON_ETH0).unwrap();
        for variable in [("HOME", "elsewhere"), ("NCCL_CONF_FILE", "elsewhere/.nccl.conf")] {
            site.assert_foresees(b"NCCL_SOCKET_IFNAME=docker0\n", &[variable]);
        }
    }
}

#[test]
fn the_off_switch_always_works_under_braid_run() {
    let (off, demand) = (("NCCL_BRAID_ENABLE", "0"), ("NCCL_NET", "Braid"));
    let in_the_file = format!("{BRAID_ON_ETH0}NCCL_BRAID_ENABLE=0\n");
    for site in sites() {
        site.assert_foresees(BRAID_ON_ETH0.as_bytes(), &[off]);
        for (file, variables) in [
            (BRAID_ON_ETH0, &[off][..]),
            (BRAID_ON_ETH0, &[off, demand]),
            ("NCCL_SOCKET_IFNAME=eth0\n", &[off, demand, ("NCCL_NET_PLUGIN", "braid")]),
            (&in_the_file, &[]),
        ] {
            let chosen = site.nccl(&site.braid("run"), file.as_bytes(), variables);
            assert_eq!(chosen, Some(("eth0".into(), false)), "{} {file:?} {variables:?}", site.release);
        }
    }
}
