//! `braid run` and `braid env`, in each layout that Braid is installed in.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{BRAID, command, plugin_library, run};
use tempfile::TempDir;

const INSTALLED: &str = "libnccl-net-braid.so";
const SHOW: &str =
    r#"printf '%s\n' "${NCCL_NET-unset}" "${NCCL_NET_PLUGIN-unset}" "${LD_LIBRARY_PATH-unset}""#;

/// A home with a `braid` and perhaps a library in it.
struct Installation {
    home: TempDir,
    program: PathBuf,
}

impl Installation {
    fn new(program: &str, library: Option<&str>) -> Self {
        let home = TempDir::new_in(Path::new(env!("CARGO_TARGET_TMPDIR")).canonicalize().unwrap()).unwrap();
        let place = |from: &Path, to: &str| {
            let to = home.path().join(to);
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            // A copy could still be open for writing, in another test's child, when it is run.
            fs::hard_link(from, &to).unwrap();
            to
        };
        let program = place(BRAID.as_ref(), program);
        if let Some(library) = library {
            place(&plugin_library(), library);
        }
        Self { home, program }
    }

    fn packaged() -> Self {
        Self::new("bin/braid", Some("lib/braid/libnccl-net-braid.so"))
    }

    fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    fn start(&self, program: &Path, words: &str) -> Command {
        let mut command = command(program.to_str().unwrap(), words);
        command.env("HOME", self.home.path()).env_remove("LD_LIBRARY_PATH").current_dir(self.home.path());
        command
    }

    fn braid(&self, words: &str) -> Command {
        self.start(&self.program, words)
    }

    /// The three variables under `braid run`, which must be the same after `braid env`.
    #[track_caller]
    fn variables(&self, flags: &str, given: &[(&str, &str)]) -> Vec<String> {
        let ran = run(self.braid(&format!("run {flags} -- sh -c")).arg(SHOW).envs(given.to_vec())).passed();
        let script = format!(r#"eval "$("$0" env {flags})"; sh -c "$1""#);
        let mut shell = self.start("sh".as_ref(), "-c");
        let evaluated = run(shell.arg(script).arg(&self.program).arg(SHOW).envs(given.to_vec())).passed();
        assert_eq!(ran.out, evaluated.out);
        ran.out.lines().map(String::from).collect()
    }
}

#[test]
fn the_library_is_found_in_a_prefix_and_beside_the_command() {
    let packaged = Installation::packaged();
    assert_eq!(packaged.variables("", &[]), ["Braid", "braid", &packaged.path("lib/braid")]);

    let flat = Installation::new("it's a `folder`/braid", Some("it's a `folder`/libnccl-net-braid.so"));
    assert_eq!(flat.variables("", &[])[2], flat.path("it's a `folder`"));
    let plain = run(&mut flat.braid("env --plain")).passed().out;
    assert!(plain.ends_with(&format!("\nLD_LIBRARY_PATH={}\n", flat.path("it's a `folder`"))), "{plain}");
}

#[test]
fn a_link_to_the_command_leads_to_its_prefix() {
    let mut installation = Installation::packaged();
    let link = installation.path("linked");
    std::os::unix::fs::symlink(std::mem::replace(&mut installation.program, link.clone().into()), link)
        .unwrap();
    assert_eq!(installation.variables("", &[])[2], installation.path("lib/braid"));
}

#[test]
fn a_library_that_the_loader_could_not_find_gets_a_link() {
    for (library, flags) in [
        ("release/libnccl_net_braid.so", ""),
        ("other/renamed.so", "--plugin other/renamed.so"),
        ("12:30/libnccl-net-braid.so", "--plugin 12:30/"),
    ] {
        let installation = Installation::new("release/braid", Some(library));
        let link = Path::new(&installation.variables(flags, &[])[2]).join(INSTALLED);
        assert!(link.starts_with(installation.path(".cache/braid")));
        assert_eq!(link.read_link().unwrap(), Path::new(&installation.path(library)));

        let mut check = installation.braid(&format!("run {flags} --"));
        check
            .arg(&installation.program)
            .arg("check")
            .args(flags.split_whitespace())
            .env("NCCL_SOCKET_IFNAME", "lo");
        let report = run(&mut check).passed().out;
        assert!(report.contains(&format!("NCCL will use {}", link.display())), "{report}");
    }
}

#[test]
fn without_a_cache_the_library_is_named_by_its_path() {
    let installation = Installation::new("braid", Some("libnccl_net_braid.so"));
    fs::write(installation.path(".cache"), "").unwrap();
    assert_eq!(
        installation.variables("", &[]),
        ["Braid", &installation.path("libnccl_net_braid.so"), "unset"]
    );
    assert!(run(&mut installation.braid("env")).err.contains("NCCL 2.21"));
}

#[test]
fn the_library_path_is_kept_and_does_not_grow() {
    let installation = Installation::packaged();
    let own = installation.path("lib/braid");
    let after = |before: &str| installation.variables("", &[("LD_LIBRARY_PATH", before)]).remove(2);
    assert_eq!(after(""), own);
    assert_eq!(after(&format!("/a:{own}/:/b")), format!("{own}:/a:/b"));
}

#[test]
fn another_transport_is_overridden_aloud() {
    let installation = Installation::packaged();
    let other = [("NCCL_NET", "FastSocket"), ("NCCL_NET_PLUGIN", "none")];
    assert_eq!(installation.variables("", &other)[..2], ["Braid", "braid"]);
    assert!(
        run(installation.braid("run true").envs(other))
            .passed()
            .err
            .contains("overriding NCCL_NET=FastSocket")
    );
}

#[test]
fn the_off_switch_needs_no_library_and_leaves_nccl_free() {
    let installation = Installation::new("bin/braid", None);
    for switch in [("NCCL_BRAID_ENABLE", "\"Off\""), ("NCCL_FAST_SOCKET_ENABLE", "0")] {
        assert_eq!(installation.variables("", &[switch, ("NCCL_NET", "braid")]), ["unset"; 3]);
        assert_eq!(installation.variables("", &[switch, ("NCCL_NET", "IB")])[0], "IB");
    }
}

#[test]
fn the_off_switch_is_read_from_nccl_s_files() {
    let installation = Installation::packaged();
    fs::write(installation.path(".nccl.conf"), "# ours\r\nNCCL_BRAID_ENABLE=0\r\n").unwrap();
    fs::write(installation.path("job.conf"), "#NCCL_BRAID_ENABLE=0\n").unwrap();
    assert_eq!(installation.variables("", &[]), ["unset"; 3]);
    assert!(run(&mut installation.braid("env")).err.contains(".nccl.conf:2"));
    assert_eq!(installation.variables("", &[("NCCL_BRAID_ENABLE", "1")])[0], "Braid");
    assert_eq!(installation.variables("", &[("NCCL_CONF_FILE", "job.conf")])[0], "Braid");
}

#[test]
fn the_off_switch_overrides_a_demand_that_it_cannot_remove() {
    let (installation, off) = (Installation::packaged(), ("NCCL_BRAID_ENABLE", "0"));
    let demand = ("NCCL_NET", "Braid");
    assert_eq!(run(installation.braid("env --plain").envs([off, demand])).passed().out, "NCCL_NET=Socket\n");
    fs::write(installation.path(".nccl.conf"), "NCCL_NET=Braid\n").unwrap();
    for (given, net) in
        [(&[off][..], "Socket"), (&[off, demand], "Socket"), (&[off, ("NCCL_NET", "IB")], "IB")]
    {
        assert_eq!(installation.variables("", given)[0], net);
    }
}

#[test]
fn an_invalid_setting_is_reported_and_the_job_runs() {
    let installation = Installation::packaged();
    let complaint = |value| run(installation.braid("run true").env("NCCL_BRAID_TIMEOUT", value)).passed().err;
    assert!(complaint("5 parsecs").contains(r#"NCCL_BRAID_TIMEOUT="5 parsecs" is not valid"#));
    assert_eq!(complaint("5m"), "");
}

#[test]
fn a_missing_library_is_explained_and_nothing_runs() {
    let installation = Installation::new("bin/braid", None);
    assert_eq!(run(&mut installation.braid("run echo ran")).failed_with("install the wheel").out, "");
    assert_eq!(run(&mut installation.braid("env")).failed_with("cargo build --release").out, "");
    run(&mut installation.braid("env --plugin absent.so")).failed_with("absent.so: No such file");
    run(&mut installation.braid("env --plugin bin")).failed_with("holds no libnccl-net-braid.so");
}

#[test]
fn the_command_takes_over_the_process() {
    let installation = Installation::packaged();
    let mut shell = installation.braid("run sh -c");
    let running = common::start(shell.args([r#"echo $$ "$@"; exit 7"#, "sh", "--plugin", "a  $b", "--help"]));
    let expected = format!("{} --plugin a  $b --help\n", running.pid());
    let outcome = running.finish();
    assert_eq!((outcome.code, outcome.out), (Some(7), expected));
    assert_eq!(run(&mut installation.braid("run ./absent")).code, Some(127));
    assert_eq!(run(&mut installation.braid("run ./bin")).code, Some(126));
}

/// Puts a libnccl of this release in a Python environment, and returns the variable that activates it.
fn virtualenv(home: &Installation, version: u32) -> (&'static str, String) {
    let folder = PathBuf::from(home.path("venv/lib/python3.12/site-packages/nvidia/nccl/lib"));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("a.c"), format!("int ncclGetVersion(int *to) {{ *to = {version}; return 0; }}"))
        .unwrap();
    run(command("cc", "-shared -fPIC -o libnccl.so.2 a.c").current_dir(folder)).passed();
    ("VIRTUAL_ENV", home.path("venv"))
}

#[test]
fn the_library_is_named_by_its_path_only_to_an_nccl_that_takes_one() {
    let home = Installation::packaged();
    let path = home.path("lib/braid/libnccl-net-braid.so");
    for (version, name) in
        [(2804, "braid"), (22005, "braid"), (22105, &path), (22703, "braid"), (22705, &path)]
    {
        let (variable, prefix) = virtualenv(&home, version);
        assert_eq!(home.variables("", &[(variable, &prefix)])[1], name, "{version}");
    }
    for (release, name) in [("2.18", "braid"), ("v2.28.9-1", &path)] {
        assert_eq!(home.variables(&format!("--nccl {release}"), &[])[1], name);
    }
}

#[test]
fn rccl_finds_a_built_library_under_its_own_name() {
    let home = Installation::new("braid", Some("libnccl_net_braid.so"));
    assert!(Path::new(&home.variables("", &[])[2]).join("librccl-net-braid.so").is_file());
}
