//! The completions and the man pages.

mod common;

use common::{BRAID, braid, command, run};
use tempfile::TempDir;

#[test]
fn bash_completes_public_subcommands_and_their_flags() {
    let complete = |words: &str| {
        let script = r#"eval "$("$0" completions bash)"; COMP_WORDS=(braid "$@"); COMP_CWORD=$#
            _braid braid "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        run(command("bash", "-c").args([script, BRAID]).args(words.split(' '))).passed().out
    };
    assert_eq!(["sur", "postmortem --js"].map(complete), ["survey\n", "--json\n"]);
    run(&mut braid("completions csh")).failed_with("bash");
}

#[test]
fn each_public_subcommand_has_a_page_with_its_flags_and_examples() {
    let folder = TempDir::new().unwrap();
    run(braid("man man1").current_dir(&folder)).passed();
    let page = |name: &str| std::fs::read_to_string(folder.path().join("man1").join(name));
    assert!(page("braid.1").unwrap().contains(r"braid\-postmortem(1)"));
    assert!([r"\-\-job", "braid top gpu"].iter().all(|it| page("braid-top.1").unwrap().contains(it)));
    assert!(page("braid-probe.1").is_err());
}
