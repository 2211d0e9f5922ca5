fn main() {
    // NCCL unloads its plugin with the last communicator, while Braid's threads may still run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // NCCL 2.28 and 2.29 then forget the plugin's name and ask for this one, which the loader
    // finds among the libraries that are still mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl-net.so");
    println!("cargo::rerun-if-changed=build.rs");
}
