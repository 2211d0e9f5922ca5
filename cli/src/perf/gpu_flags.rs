//! The flags of nccl-tests that mean nothing without a GPU. They are taken, so that a pasted command runs.

macro_rules! gpu_flags {
    ($($short:literal $long:ident,)+) => {
        #[derive(clap::Args, Clone, Debug, Default)]
        #[command(rename_all = "snake_case")]
        pub struct GpuFlags {
            $(#[arg(short = $short, long, hide = true)] $long: Option<String>,)+
        }

        impl GpuFlags {
            /// Such as "-G -R".
            pub fn given(&self) -> Option<String> {
                let given = [$(self.$long.as_ref().map(|_| format!("-{}", $short)),)+];
                given.into_iter().flatten().reduce(|all, flag| format!("{all} {flag}"))
            }
        }
    };
}

gpu_flags! {
    'p' parallel_init,
    'y' stream_null,
    'G' cudagraph,
    'C' report_cputime,
    'R' local_register,
    'x' cta_policy,
    'D' device_implementation,
    'V' device_cta_count,
    'M' memory,
    'u' unalign,
    'I' per_iter_timing,
    'K' per_iter_skip,
}
