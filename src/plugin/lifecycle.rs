//! Starts the plugin with its first communicator, and stops it with its last.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};
use std::time::{Duration, Instant};

use super::context::{Context, FINALIZE_PATIENCE};
use super::devices::devices;
use super::directory::Pairing;
use super::runtime::Runtime;
use crate::VERSION;
use crate::config::{self, Loaded};
use crate::error::{Class, Result};
use crate::host::interfaces::{self, Choice, Interface};
use crate::host::{cpus, nic};
use crate::io::background::Background;
use crate::io::driver::Kind;
use crate::io::reactor::Reactor;
use crate::protocol::Role;
use crate::sync::{lock, try_lock};
use crate::sys::{descriptor, thread};
use crate::telemetry::log;

/// The last chance for those messages: enough to replace a flow several times over.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// Together they outlast a time slice that the lock's holder may have lost.
const LOCK_RETRY: Duration = Duration::from_millis(1);
const LOCK_ATTEMPTS: usize = 200;

struct Plugin {
    running: Option<(Arc<Runtime>, Background)>,
    contexts: usize,
    /// The one context of ABI 10 and older, which is never finalized.
    legacy: Option<Arc<Context>>,
}

static PLUGIN: Mutex<Plugin> = Mutex::new(Plugin { running: None, contexts: 0, legacy: None });
/// The [`descriptor::generation`] that [`PLUGIN`] belongs to.
static GENERATION: AtomicU32 = AtomicU32::new(0);

fn plugin() -> MutexGuard<'static, Plugin> {
    let mut plugin = lock(&PLUGIN);
    if GENERATION.swap(descriptor::generation(), Relaxed) != descriptor::generation() {
        // The parent's threads are not in this process, and may have been holding any lock.
        std::mem::forget((plugin.running.take(), plugin.legacy.take()));
        plugin.contexts = 0;
    }
    plugin
}

/// Makes the context of a communicator or, with no `communicator`, the legacy one. `None` when
/// Braid is off or has no interface: NCCL 2.28 and 2.29 can crash if `init` fails, so it succeeds
/// and offers no device.
pub(crate) fn init(communicator: Option<u64>, traffic_class: Option<u8>) -> Option<Arc<Context>> {
    crate::telemetry::origin::note_communicator(communicator);
    let mut plugin = plugin();
    if plugin.contexts == 0 || communicator.is_none() {
        let started = plugin.start();
        if let Err(reason) = &started {
            log::warn(&format!("not in use: {reason}"));
        }
        if started != Ok(true) {
            devices().discover(&[], &config::Settings::default());
            return None;
        }
    }
    let context = Arc::new(Context::new(plugin.running.as_ref()?.0.clone(), communicator, traffic_class));
    if communicator.is_some() || plugin.legacy.replace(context.clone()).is_none() {
        plugin.contexts += 1;
    }
    Some(context)
}

pub(crate) fn legacy_context() -> Option<Arc<Context>> {
    plugin().legacy.clone()
}

pub(crate) fn finalize(context: &Context) -> Result<()> {
    if context.runtime.is_inherited() {
        return Ok(());
    }
    context.end();
    context.runtime.wait_until_settled(|pairing| pairing.terms.context == context.id, FINALIZE_PATIENCE);
    let mut plugin = plugin();
    plugin.contexts = plugin.contexts.checked_sub(1).ok_or(Class::Usage.error("finalize without init"))?;
    if plugin.contexts == 0 {
        log::silence();
        // Otherwise the background thread stays, and goes on delivering.
        if let Some((_, background)) = plugin.running.take_if(|(runtime, _)| runtime.is_settled(|_| true)) {
            background.stop();
        }
    }
    Ok(())
}

/// Delivers the sends that are under way, if the process ends without closing its comms. It runs
/// before the exit handlers of CUDA, which were registered earlier and free NCCL's buffers.
extern "C" fn before_buffers_are_freed() {
    _ = catch_unwind(|| deliver(|pairing| pairing.connection.promise_delivery()));
}

/// Delivers what the kernel or a copy holds, and reads no buffer again.
pub(crate) fn at_exit() {
    if GENERATION.load(Relaxed) == descriptor::generation() {
        // NCCL's logger may be gone.
        log::silence();
    }
    deliver(|Pairing { connection, terms, .. }| {
        if terms.handle.role == Role::Sender && connection.inspect(|it| it.done() < it.posted()) == Some(true)
        {
            connection.close();
        }
    });
}

fn deliver(prepare: impl Fn(&Pairing)) {
    static DEADLINE: OnceLock<Instant> = OnceLock::new();
    if GENERATION.load(Relaxed) != descriptor::generation() {
        return;
    }
    // Another thread may hold the lock for a moment, and this one for ever, if a signal led here.
    let attempt = || try_lock(&PLUGIN).ok_or_else(|| std::thread::sleep(LOCK_RETRY)).ok();
    let plugin = std::iter::repeat_with(attempt).take(LOCK_ATTEMPTS).flatten().next();
    let runtime = plugin.and_then(|plugin| Some(plugin.running.as_ref()?.0.clone()));
    if let Some(runtime) = runtime {
        runtime.directory.pairings().iter().for_each(|pairing| prepare(pairing));
        if !runtime.is_settled(|_| true) {
            let deadline = DEADLINE.get_or_init(|| Instant::now() + EXIT_PATIENCE);
            runtime.wait_until_settled(|_| true, deadline.saturating_duration_since(Instant::now()));
        }
    }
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
        let all = interfaces::all().map_err(|error| format!("cannot list the interfaces: {error}"))?;
        let choice = Choice::from_lookup(config::variable);
        let (chosen, allowed) = (choice.select(&all)?, choice.allowed(&all));
        devices().discover(&chosen, &loaded.settings);
        devices().offered = allowed.iter().filter(|it| it.can_be_offered()).cloned().collect();
        let runtime = match &self.running {
            Some((runtime, _)) => runtime.clone(),
            None => self.launch(loaded.settings, all).map_err(|error| format!("cannot start: {error}"))?,
        };
        let describe = |(index, it): (usize, &Interface)| format!(" [{index}]{}:{}", it.name, it.address);
        log::info(&format!(
            "version {VERSION}, using{}, io {}, up to {} workers, settings:{}",
            chosen.iter().enumerate().map(describe).collect::<String>(),
            runtime.reactor.driver.name(),
            runtime.reactor.workers.size(),
            if changed.is_empty() { " all default" } else { &changed },
        ));
        advise(&loaded.not_needed, &chosen, &allowed);
        Ok(true)
    }

    fn launch(&mut self, settings: config::Settings, all: Vec<Interface>) -> std::io::Result<Arc<Runtime>> {
        let driver = Kind::choose(settings.io).unwrap_or_else(|error| {
            log::warn(&format!(
                "NCCL_BRAID_IO asks for io_uring, which is not available here ({error}); using epoll"
            ));
            Kind::Epoll
        });
        let seats = cpus::seats(&settings, &devices().numa_nodes());
        let runtime = Arc::new(Runtime::new(Reactor::new(settings, driver, seats)?, all)?);
        self.running = Some((runtime.clone(), Background::start(&runtime.reactor, runtime.clone())?));
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| thread::at_exit(before_buffers_are_freed));
        Ok(runtime)
    }
}

/// Says once what the operator may want to change.
fn advise(not_needed: &[&str], chosen: &[Interface], allowed: &[Interface]) {
    static ADVISED: AtomicBool = AtomicBool::new(false);
    if ADVISED.swap(true, Relaxed) {
        return;
    }
    if !not_needed.is_empty() {
        log::info(&format!("not needed by Braid, which tunes itself: {}", not_needed.join(", ")));
    }
    for interface in interfaces::passed_over_as_link_local(chosen, allowed) {
        let (name, address) = (&interface.name, interface.address);
        let text = format!(
            "{name} ({address}) is passed over, since its address is link-local and another interface's is not; \
             to use it, set NCCL_SOCKET_IFNAME={name}"
        );
        if nic::rivals(interface, chosen) { log::warn(&text) } else { log::info(&text) }
    }
    let rdma = nic::rdma_devices();
    if !rdma.is_empty() && config::variable("NCCL_IB_DISABLE").is_none_or(|value| value == "0") {
        log::warn(&format!(
            "this host has RDMA devices ({}), which are probably faster than TCP, but NCCL prefers a plugin to \
             them; set NCCL_BRAID_ENABLE=0 to use them, or NCCL_IB_DISABLE=1 to silence this",
            rdma.join(", ")
        ));
    }
}
