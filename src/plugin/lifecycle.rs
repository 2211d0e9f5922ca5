//! Starts the plugin with its first communicator, and stops it with its last.

use std::panic::catch_unwind;
use std::sync::{Arc, Mutex, Weak};

use super::advice;
use super::context::{Context, FINALIZE_PATIENCE};
use super::devices::devices;
use super::runtime::Runtime;
use crate::VERSION;
use crate::config::{self, Loaded, Settings};
use crate::engine::Engine;
use crate::engine::driver::Kind;
use crate::engine::supervisor::Supervisor;
use crate::error::{Class, Result};
use crate::host::interfaces::{self, Choice, Interface};
use crate::host::{cpus, nccl_tls};
use crate::protocol::wire::record::Protection;
use crate::sync::{lock, lock_or_give_up};
use crate::sys::per_process::PerProcess;
use crate::sys::thread;
use crate::telemetry::log;

#[derive(Default)]
struct Plugin {
    running: Option<(Arc<Runtime>, Supervisor)>,
    contexts: usize,
    /// The one context of ABI 10 and older, which is never finalized.
    legacy: Option<Arc<Context>>,
}

static PLUGIN: PerProcess<Mutex<Plugin>> = PerProcess::new();
/// For the exit handlers, which must not wait for an `init` that holds [`PLUGIN`].
static RUNTIME: PerProcess<Mutex<Weak<Runtime>>> = PerProcess::new();

/// Makes the context of a communicator or, with no `communicator`, the legacy one. `None` when
/// Braid is off or has no interface: NCCL 2.28 and 2.29 can crash if `init` fails, so it succeeds
/// and offers no device.
pub(crate) fn init(communicator: Option<u64>, traffic_class: Option<u8>) -> Option<Arc<Context>> {
    crate::telemetry::origin::note_communicator(communicator);
    let mut plugin = lock(PLUGIN.get());
    if plugin.contexts == 0 || communicator.is_none() {
        let started = plugin.start();
        if let Err(reason) = &started {
            log::warn(&format!("not in use: {reason}"));
        }
        if started != Ok(true) {
            devices().discover(&[], &Settings::default());
            return None;
        }
    }
    let runtime = plugin.running.as_ref()?.0.clone();
    let protection = protection(&runtime.engine.settings);
    let context = Arc::new(Context::new(runtime, communicator, traffic_class, protection));
    if communicator.is_some() || plugin.legacy.replace(context.clone()).is_none() {
        plugin.contexts += 1;
    }
    Some(context)
}

/// NCCL may be given its key between one communicator and the next.
fn protection(settings: &Settings) -> Protection {
    let reason = match settings.encrypt {
        Some(on) => on.then_some("NCCL_BRAID_ENCRYPT is on"),
        None if settings.key_file.is_some() => Some("NCCL_BRAID_KEY_FILE is set"),
        None => nccl_tls::may_be_on(log::logger_address()).then_some("NCCL's own TLS may be on"),
    };
    match reason.inspect(|reason| log::info(&format!("flows are encrypted, since {reason}"))) {
        Some(_) => Protection::Encryption,
        None if settings.checksum => Protection::Checksum,
        None => Protection::Headers,
    }
}

pub(crate) fn legacy_context() -> Option<Arc<Context>> {
    lock(PLUGIN.get()).legacy.clone()
}

pub(crate) fn finalize(context: &Context) -> Result<()> {
    if context.runtime.is_inherited() {
        return Ok(());
    }
    context.end();
    context.runtime.wait_until_settled(|pairing| pairing.terms.context == context.id, FINALIZE_PATIENCE);
    let mut plugin = lock(PLUGIN.get());
    plugin.contexts = plugin.contexts.checked_sub(1).ok_or(Class::Usage.error("finalize without init"))?;
    if plugin.contexts == 0 {
        log::silence();
        // Otherwise the supervisor stays, and goes on delivering.
        if let Some((_, supervisor)) = plugin.running.take_if(|(runtime, _)| runtime.is_settled(|_| true)) {
            *lock(RUNTIME.get()) = Weak::new();
            supervisor.stop();
        }
    }
    Ok(())
}

/// Puts Braid ahead of every exit handler so far, such as CUDA's, which frees NCCL's buffers.
pub(super) fn watch_exit() {
    extern "C" fn before_buffers_are_freed() {
        _ = catch_unwind(|| {
            runtime_at_exit().inspect(|runtime| runtime.exit.release_buffers(&runtime.engine))
        });
    }
    thread::at_exit(before_buffers_are_freed);
}

pub(crate) fn at_exit() {
    // NCCL's logger may be gone.
    log::silence();
    runtime_at_exit().inspect(|runtime| runtime.exit.flush(&runtime.engine));
}

fn runtime_at_exit() -> Option<Arc<Runtime>> {
    lock_or_give_up(RUNTIME.existing()?)?.upgrade()
}

impl Plugin {
    /// Returns whether Braid is switched on.
    fn start(&mut self) -> std::result::Result<bool, String> {
        let loaded = Loaded::from_env();
        loaded.warnings.iter().for_each(|warning| log::warn(warning));
        let changed: String = loaded.changed.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        if !loaded.settings.enable {
            log::info(&format!("version {VERSION} is switched off; settings:{changed}"));
            return Ok(false);
        }
        if let Some(reason) = advice::reason_to_yield(&loaded.settings) {
            log::info(&format!("version {VERSION} offers no device, since {reason}"));
            return Ok(false);
        }
        let all = interfaces::all().map_err(|error| format!("cannot list the interfaces: {error}"))?;
        let choice = Choice::from_lookup(config::variable);
        let (chosen, allowed) = (choice.select(&all)?, choice.allowed(&all));
        devices().discover(&chosen, &loaded.settings);
        devices().offered = allowed.iter().filter(|it| it.can_be_offered()).cloned().collect();
        let (runtime, _) = match &self.running {
            Some(running) => running,
            None => self.running.insert(
                launch(loaded.settings.clone(), all)
                    .map_err(|error| format!("cannot start: {error}{}", thread::remedy(&error)))?,
            ),
        };
        let describe = |(index, it): (usize, &Interface)| format!(" [{index}]{}:{}", it.name, it.address);
        log::info(&format!(
            "version {VERSION}, using{}, io {}, up to {} workers, settings:{}",
            chosen.iter().enumerate().map(describe).collect::<String>(),
            runtime.engine.driver.name(),
            runtime.engine.pool_size(),
            if changed.is_empty() { " all default" } else { &changed },
        ));
        advice::advise(&loaded, &chosen, &allowed);
        Ok(true)
    }
}

fn launch(settings: Settings, all: Vec<Interface>) -> std::io::Result<(Arc<Runtime>, Supervisor)> {
    let driver = Kind::choose(settings.io).unwrap_or_else(|error| {
        log::warn(&format!(
            "NCCL_BRAID_IO asks for io_uring, which is not available here ({error}); using epoll"
        ));
        Kind::Epoll
    });
    let placements = cpus::placements(&settings, &devices().numa_nodes());
    let (runtime, supervisor) = Runtime::start(Engine::new(settings, driver, placements)?, all)?;
    *lock(RUNTIME.get()) = Arc::downgrade(&runtime);
    watch_exit();
    Ok((runtime, supervisor))
}
