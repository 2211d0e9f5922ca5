use std::path::Path;

fn main() {
    // NCCL's logger is variadic, and stable Rust cannot define such a function.
    cc::Build::new().file("src/plugin/log.c").compile("braid_cli_log");
    println!("cargo::rerun-if-changed=src/plugin/log.c");

    // The slowed clock is preloaded into ranks, so it is a library of its own, which the command carries.
    let library = Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets it")).join("cores.so");
    let mut compiler = cc::Build::new().warnings(false).debug(false).opt_level(2).get_compiler().to_command();
    compiler.args(["-shared", "-fPIC", "src/job/cores.c", "-ldl", "-o"]).arg(library);
    assert!(compiler.status().is_ok_and(|status| status.success()), "{compiler:?} failed");
    println!("cargo::rerun-if-changed=src/job/cores.c");
}
