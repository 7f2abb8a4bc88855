//! A CUDA context. Work is queued, runs later on another thread, and fails at some later call.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ptx_interpreter::{Fault, Launch, Module, Problem};

use super::Status;
use super::memory::DeviceMemory;
use super::silicon::{Ecc, Silicon};
use crate::CardState;
use crate::fault::Kind;
use crate::node::{CardSpec, Node};

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const DEVICE_UNAVAILABLE: u32 = 46;
pub const ECC_UNCORRECTABLE: u32 = 214;
pub const NO_BINARY_FOR_GPU: u32 = 209;
pub const INVALID_PTX: u32 = 218;
pub const UNSUPPORTED_PTX_VERSION: u32 = 222;
pub const INVALID_HANDLE: u32 = 400;
pub const NOT_FOUND: u32 = 500;
pub const NOT_READY: u32 = 600;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const ILLEGAL_INSTRUCTION: u32 = 715;
pub const MISALIGNED_ADDRESS: u32 = 716;
pub const LAUNCH_FAILED: u32 = 719;
pub const UNKNOWN: u32 = 999;

/// How often the card's shared state hears of this process's load.
const HEARTBEAT: Duration = Duration::from_millis(25);
/// A kernel is loaded at its first launch, which needs this much free.
const LAZY_LOAD_BYTES: usize = 4096;
const MAX_SHARED_BYTES: usize = 48 << 10;
/// The interpreter lists a launch's blocks in memory.
const MAX_BLOCKS: u64 = 1 << 28;

enum Work {
    Launch {
        module: Arc<Module>,
        kernel: usize,
        grid: [u32; 3],
        block: [u32; 3],
        parameters: Vec<u64>,
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Record(usize),
    /// The modelled seconds of a copy that the caller has made.
    Spent(f64),
}

#[derive(Default)]
struct Event {
    /// It is complete once this many items of work are.
    after: u64,
    at_s: Option<f64>,
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    submitted: u64,
    completed: u64,
    events: Vec<Event>,
    modules: Vec<Arc<Module>>,
    functions: Vec<(usize, usize)>,
    launched: HashSet<(usize, usize)>,
    sticky_error: Option<u32>,
    temperature_c: f64,
    /// Work was queued since the last heartbeat.
    used: bool,
    /// A kernel is running.
    launching: bool,
}

pub struct Context {
    node: Node,
    pub card: CardSpec,
    pub random: Mutex<fastrand::Rng>,
    /// A bit for each card whose memory it may reach.
    pub reaches: AtomicU32,
    memory: Mutex<DeviceMemory>,
    stream: Mutex<Stream>,
    changed: Condvar,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn require(condition: bool, error: u32) -> Status {
    if condition { Ok(()) } else { Err(error) }
}

impl Context {
    pub fn create(node: &Node, card: &CardSpec) -> Status<Arc<Self>> {
        let others = node.update(card, |_| {}).map_err(|_| UNKNOWN)?.clients;
        require(others.is_empty() || !card.has(Kind::ExclusiveMode {}), DEVICE_UNAVAILABLE)?;
        let state =
            node.update(card, |state| state.clients.push((std::process::id(), 0))).map_err(|_| UNKNOWN)?;
        require(!state.lost, UNKNOWN)?;
        let strangers = state.strangers(card).iter().sum::<f64>() * card.scaled_bytes() as f64;
        let taken = strangers as u64 + state.clients.iter().map(|client| client.1).sum::<u64>();
        let memory = DeviceMemory::new(card.scaled_bytes(), taken, card.seed()).map_err(|_| OUT_OF_MEMORY)?;
        let stream = Stream { temperature_c: state.temperature_c, ..Stream::default() };
        let context = Arc::new(Self {
            node: node.clone(),
            card: card.clone(),
            random: fastrand::Rng::with_seed(card.seed() ^ u64::from(std::process::id())).into(),
            reaches: 0.into(),
            memory: memory.into(),
            stream: stream.into(),
            changed: Condvar::new(),
        });
        let (executor, heart, silicon) =
            (context.clone(), context.clone(), Silicon::new(card.clone(), state.loaded_ms));
        std::thread::Builder::new().spawn(move || executor.execute(silicon)).map_err(|_| UNKNOWN)?;
        std::thread::Builder::new().spawn(move || heart.beat(state.brown_outs)).map_err(|_| UNKNOWN)?;
        Ok(context)
    }

    /// The stream, unless an earlier error has ruined the context.
    fn stream(&self) -> Status<MutexGuard<'_, Stream>> {
        let stream = lock(&self.stream);
        stream.sticky_error.map_or(Ok(stream), Err)
    }

    fn submit(&self, work: Work) -> Status<u64> {
        let mut stream = self.stream()?;
        stream.used |= !matches!(work, Work::Record(_) | Work::Spent(_));
        stream.queue.push_back(work);
        stream.submitted += 1;
        self.changed.notify_all();
        Ok(stream.submitted)
    }

    fn wait_until(&self, completed: u64) -> Status {
        let waiting = |stream: &mut Stream| stream.completed < completed && stream.sticky_error.is_none();
        drop(self.changed.wait_while(self.stream()?, waiting));
        self.stream().map(drop)
    }

    /// The memory, once all queued work is done.
    pub fn settled_memory(&self) -> Status<MutexGuard<'_, DeviceMemory>> {
        let submitted = self.stream()?.submitted;
        self.wait_until(submitted)?;
        let (temperature_c, mut memory) = (self.stream()?.temperature_c, lock(&self.memory));
        memory.set_faults(self.card.acting(temperature_c));
        Ok(memory)
    }

    pub fn allocate(&self, bytes: usize) -> Status<u64> {
        require(bytes > 0, INVALID_VALUE)?;
        let mut memory = self.settled_memory()?;
        let (address, held) = (memory.allocate(bytes).ok_or(OUT_OF_MEMORY)?, memory.held());
        let ours = |client: &&mut (u32, u64)| client.0 == std::process::id();
        let note =
            |state: &mut CardState| state.clients.iter_mut().filter(ours).for_each(|client| client.1 = held);
        self.node.update(&self.card, note).map(|_| address).map_err(|_| UNKNOWN)
    }

    pub fn load_module(&self, ptx: &str) -> Status<usize> {
        let module = Module::parse(ptx).map_err(|error| {
            eprintln!("gpu-sim: {error}");
            INVALID_PTX
        })?;
        let driver = &self.node.spec.driver;
        require(
            module.version <= driver.ptx,
            if driver.branch < 455 { INVALID_PTX } else { UNSUPPORTED_PTX_VERSION },
        )?;
        require(module.target <= self.card.model.target(), NO_BINARY_FOR_GPU)?;
        require(module.kernels.iter().all(|kernel| kernel.shared_bytes <= MAX_SHARED_BYTES), INVALID_PTX)?;
        let mut stream = self.stream()?;
        stream.modules.push(Arc::new(module));
        Ok(stream.modules.len() - 1)
    }

    pub fn function(&self, module: usize, name: &str) -> Status<usize> {
        let mut stream = self.stream()?;
        let kernels = &stream.modules.get(module).ok_or(INVALID_HANDLE)?.kernels;
        let kernel = kernels.iter().position(|kernel| kernel.name == name).ok_or(NOT_FOUND)?;
        stream.functions.push((module, kernel));
        Ok(stream.functions.len() - 1)
    }

    /// `parameter` reads the caller's parameter with this index and size.
    pub fn launch(
        &self,
        function: usize,
        grid: [u32; 3],
        block: [u32; 3],
        parameter: impl Fn(usize, usize) -> Status<u64>,
    ) -> Status {
        let mut stream = self.stream()?;
        let (module_index, kernel) = *stream.functions.get(function).ok_or(INVALID_HANDLE)?;
        let (module, is_new) =
            (stream.modules[module_index].clone(), !stream.launched.contains(&(module_index, kernel)));
        let within = |sides: [u32; 3], limits: [u32; 3]| {
            sides.iter().zip(limits).all(|(side, limit)| (1..=limit).contains(side))
        };
        require(
            within(grid, [i32::MAX as u32, 65_535, 65_535]) && within(block, [1024, 1024, 64]),
            INVALID_VALUE,
        )?;
        require(
            block.iter().product::<u32>() <= module.kernels[kernel].max_threads.unwrap_or(1024),
            INVALID_VALUE,
        )?;
        require(grid.iter().map(|&side| u64::from(side)).product::<u64>() <= MAX_BLOCKS, INVALID_VALUE)?;
        if is_new {
            drop(stream);
            require(self.settled_memory()?.free_and_total().0 >= LAZY_LOAD_BYTES, OUT_OF_MEMORY)?;
            stream = self.stream()?;
            stream.launched.insert((module_index, kernel));
        }
        drop(stream);
        let sizes = module.kernels[kernel].parameter_bytes.iter().enumerate();
        let parameters = sizes.map(|(index, &bytes)| parameter(index, bytes)).collect::<Status<_>>()?;
        self.submit(Work::Launch { module, kernel, grid, block, parameters }).map(drop)
    }

    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Status {
        require(bytes as u64 <= self.card.scaled_bytes(), INVALID_VALUE)?;
        self.submit(Work::Copy { to, from, bytes }).map(drop)
    }

    pub fn spend(&self, seconds: f64) -> Status {
        self.submit(Work::Spent(seconds)).map(drop)
    }

    pub fn temperature_c(&self) -> Status<f64> {
        Ok(self.stream()?.temperature_c)
    }

    pub fn create_event(&self) -> Status<usize> {
        let mut stream = self.stream()?;
        stream.events.push(Event::default());
        Ok(stream.events.len() - 1)
    }

    pub fn record(&self, event: usize) -> Status {
        require(event < self.stream()?.events.len(), INVALID_HANDLE)?;
        let after = self.submit(Work::Record(event))?;
        self.stream()?.events[event].after = after;
        Ok(())
    }

    pub fn wait_for(&self, event: usize) -> Status {
        let after = self.stream()?.events.get(event).ok_or(INVALID_HANDLE)?.after;
        self.wait_until(after)
    }

    pub fn time_of(&self, event: usize) -> Status<f64> {
        let stream = self.stream()?;
        let event = stream.events.get(event).ok_or(INVALID_HANDLE)?;
        require(event.after <= stream.completed, NOT_READY)?;
        event.at_s.ok_or(INVALID_HANDLE)
    }

    fn ruin(&self, error: u32) {
        lock(&self.stream).sticky_error.get_or_insert(error);
        self.changed.notify_all();
    }

    fn beat(&self, brown_outs: u32) {
        loop {
            let mut stream = lock(&self.stream);
            let working = stream.launching && stream.sticky_error.is_none();
            let loaded = std::mem::take(&mut stream.used) || working;
            drop(stream);
            match self.node.update(&self.card, if loaded { CardState::load } else { |_: &mut CardState| {} })
            {
                Ok(state) if !state.lost && state.brown_outs == brown_outs => {
                    lock(&self.stream).temperature_c = state.temperature_c
                }
                _ => return self.ruin(LAUNCH_FAILED),
            }
            self.node.strain_supply().ok();
            std::thread::sleep(HEARTBEAT);
        }
    }

    fn execute(&self, mut silicon: Silicon) {
        // A real card takes no processor time from the product. This thread yields its own where it can.
        rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10).ok();
        let mut clock_s = 0.0;
        loop {
            let idle = |stream: &mut Stream| stream.queue.is_empty();
            let work = self
                .changed
                .wait_while(lock(&self.stream), idle)
                .ok()
                .and_then(|mut stream| stream.queue.pop_front());
            match work.map_or(Err(UNKNOWN), |work| self.perform(work, &mut silicon, clock_s)) {
                Ok(seconds) => clock_s += seconds,
                Err(error) => return self.ruin(error),
            }
            lock(&self.stream).completed += 1;
            self.changed.notify_all();
        }
    }

    fn perform(&self, work: Work, silicon: &mut Silicon, clock_s: f64) -> Status<f64> {
        match work {
            Work::Record(event) => {
                self.stream().map(|mut stream| stream.events[event].at_s = Some(clock_s)).map(|()| 0.0)
            }
            Work::Spent(seconds) => Ok(seconds),
            Work::Copy { to, from, bytes } => {
                let (mut memory, mut buffer) = (lock(&self.memory), vec![0; bytes]);
                require(memory.read(from, &mut buffer) && memory.write(to, &buffer), ILLEGAL_ADDRESS)?;
                Ok(silicon.moving_s(2 * bytes as u64))
            }
            Work::Launch { module, kernel, grid, block, parameters } => {
                self.stream()?.launching = true;
                let temperature = || self.temperature_c().ok();
                if self.card.acting(temperature().unwrap_or(0.0)).any(|fault| fault == Kind::Hang {}) {
                    super::block_for_ever();
                }
                let launch = Launch { kernel: &module.kernels[kernel], grid, block, parameters: &parameters };
                let outcome = silicon.run(&launch, &mut lock(&self.memory), temperature);
                lock(&self.stream).launching = false;
                let Ecc { corrected, uncorrected } = std::mem::take(&mut silicon.ecc);
                if corrected > 0 || uncorrected {
                    let note = |state: &mut CardState| {
                        state.ecc_corrected += corrected;
                        state.ecc_uncorrected += u64::from(uncorrected);
                        state.xids.extend(uncorrected.then(|| {
                            (48, "An uncorrectable double bit error (DBE) has been detected.".into())
                        }));
                    };
                    self.node.update(&self.card, note).map_err(|_| UNKNOWN)?;
                }
                outcome.map_err(|fault| {
                    if uncorrected { ECC_UNCORRECTABLE } else { self.raise(&launch.kernel.name, &fault) }
                })
            }
        }
    }

    fn raise(&self, kernel: &str, fault: &Fault) -> u32 {
        let (error, xid) = match fault.problem {
            Problem::OutOfBounds(_) => (ILLEGAL_ADDRESS, 31),
            Problem::Misaligned(_) => (MISALIGNED_ADDRESS, 13),
            Problem::Diverged => (ILLEGAL_INSTRUCTION, 13),
        };
        self.node
            .update(&self.card, |state| state.xids.push((xid, format!("{kernel}: {fault}"))))
            .map_or(UNKNOWN, |_| error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fleet;

    const PTX: &str = ".version 7.0\n.target sm_61\n.address_size 64\n.visible .entry poke(\n.param .u64 to\n)\n\
                       .maxntid 64, 1, 1\n{\n.reg .b64 %rd<1>;\nld.param.u64 %rd0, [to];\nst.global.u32 [%rd0], 7;\n}\n";

    fn context(model: &str, driver: &str) -> (Arc<Context>, tempfile::TempDir) {
        let mut fleet =
            Fleet::parse(&format!("[[node]]\nnames = 'n'\ngpus = ['{model}']\ndriver = '{driver}'")).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let node = Node::create(folder.path().into(), fleet.nodes.remove(0)).unwrap();
        (Context::create(&node, &node.spec.cards[0]).unwrap(), folder)
    }

    #[test]
    fn ptx_that_is_too_new_is_refused() {
        let load = |model, driver, ptx: &str| context(model, driver).0.load_module(ptx);
        assert_eq!(load("TITAN Xp", "470.1", PTX), Ok(0));
        assert_eq!(load("TITAN Xp", "470.1", &PTX.replace("7.0", "7.8")), Err(UNSUPPORTED_PTX_VERSION));
        assert_eq!(load("TITAN Xp", "440.1", PTX), Err(INVALID_PTX));
        assert_eq!(load("GeForce GTX 950M", "470.1", PTX), Err(NO_BINARY_FOR_GPU));
    }

    #[test]
    fn bad_shapes_and_a_first_launch_on_a_full_card_are_refused() {
        let (context, _folder) = context("TITAN Xp", "550.1");
        let poke = context.function(context.load_module(PTX).unwrap(), "poke").unwrap();
        for (grid, block) in [([0, 1, 1], [1, 1, 1]), ([1, 65_536, 1], [1, 1, 1]), ([1, 1, 1], [65, 1, 1])] {
            assert_eq!(context.launch(poke, grid, block, |_, _| Ok(0)), Err(INVALID_VALUE));
        }
        let free = context.settled_memory().unwrap().free_and_total().0;
        let all = context.allocate(free).unwrap();
        assert_eq!(context.launch(poke, [1; 3], [1; 3], |_, _| Ok(all)), Err(OUT_OF_MEMORY));
    }

    #[test]
    fn an_overrun_surfaces_late_sticks_and_is_logged() {
        let (context, _folder) = context("TITAN Xp", "550.1");
        let poke = context.function(context.load_module(PTX).unwrap(), "poke").unwrap();
        let buffer = context.allocate(64).unwrap();
        assert_eq!(context.launch(poke, [1; 3], [1; 3], |_, _| Ok(buffer + 64)), Ok(()));
        assert_eq!(context.settled_memory().err(), Some(ILLEGAL_ADDRESS));
        assert_eq!(context.create_event(), Err(ILLEGAL_ADDRESS));
        let log = std::fs::read_to_string(context.node.kernel_log()).unwrap();
        assert!(log.starts_with("NVRM: Xid (PCI:0000:1a:00): 31, poke: PTX line 11"), "{log}");
    }
}
