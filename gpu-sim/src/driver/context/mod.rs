//! A CUDA context. Work is queued, runs later on another thread, and fails at some later call.
//! Its streams take turns in a seeded shuffle, so nothing may count on an order between them.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ptx_interpreter::{Fault, Launch, Module, Problem};

use super::Status;
use super::memory::DeviceMemory;
use super::silicon::{Ecc, Silicon};
use crate::CardState;
use crate::fault::Kind;
use crate::node::{CardSpec, Node};
use crate::state::Draw;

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
/// NVML's power is a mean over this long.
const POWER_WINDOW: Duration = Duration::from_secs(1);

/// The stream of a call that names none.
pub const DEFAULT_STREAM: usize = 0;

/// Does its work when its turn comes, and gives the modelled seconds.
pub type Job = Box<dyn FnOnce(&Context, &mut Silicon) -> Status<f64> + Send>;

enum Work {
    Launch {
        module: Arc<Module>,
        kernel: usize,
        grid: [u32; 3],
        block: [u32; 3],
        parameters: Vec<u64>,
    },
    /// A library's kernel, on the tensor cores.
    Library(Job),
    /// A copy, which does not count as load.
    Copy(Job),
    Record(usize),
}

#[derive(Default)]
struct Event {
    /// It is complete once this many items of that stream's work are.
    stream: usize,
    after: u64,
    at_s: Option<f64>,
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    submitted: u64,
    completed: u64,
    clock_s: f64,
    last_launch: Option<Instant>,
}

#[derive(Default)]
struct Queues {
    streams: Vec<Stream>,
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
    last_tensor_launch: Option<Instant>,
}

impl Queues {
    fn draw(&self) -> Draw {
        let is_recent =
            |time: Option<Instant>| time.is_some_and(|time| time.elapsed() < POWER_WINDOW);
        let streams = self
            .streams
            .iter()
            .filter(|stream| is_recent(stream.last_launch))
            .count();
        Draw {
            on_tensor_cores: is_recent(self.last_tensor_launch),
            on_two_streams: streams > 1,
        }
    }
}

pub struct Context {
    node: Node,
    pub card: CardSpec,
    pub random: Mutex<fastrand::Rng>,
    /// A bit for each card whose memory it may reach.
    pub reaches: AtomicU32,
    memory: Mutex<DeviceMemory>,
    queues: Mutex<Queues>,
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
        require(
            others.is_empty() || !card.has(Kind::ExclusiveMode {}),
            DEVICE_UNAVAILABLE,
        )?;
        let state = node
            .update(card, |state| {
                state.clients.push((std::process::id(), 0));
                state.contexts_made += 1;
            })
            .map_err(|_| UNKNOWN)?;
        require(!state.lost, UNKNOWN)?;
        let strangers = state.strangers(card).iter().sum::<f64>() * card.scaled_bytes() as f64;
        let taken = strangers as u64 + state.clients.iter().map(|client| client.1).sum::<u64>();
        let memory = DeviceMemory::new(card.scaled_bytes(), taken, card.seed())
            .map_err(|_| OUT_OF_MEMORY)?;
        let queues = Queues {
            streams: vec![Stream::default()],
            temperature_c: state.temperature_c,
            ..Queues::default()
        };
        let context = Arc::new(Self {
            node: node.clone(),
            card: card.clone(),
            random: fastrand::Rng::with_seed(card.seed() ^ u64::from(std::process::id())).into(),
            reaches: 0.into(),
            memory: memory.into(),
            queues: queues.into(),
            changed: Condvar::new(),
        });
        let executor = context.clone();
        let heart = context.clone();
        let silicon = Silicon::new(card.clone(), state.loaded_ms);
        std::thread::Builder::new()
            .spawn(move || executor.execute(silicon))
            .map_err(|_| UNKNOWN)?;
        std::thread::Builder::new()
            .spawn(move || heart.beat(state.brown_outs))
            .map_err(|_| UNKNOWN)?;
        Ok(context)
    }

    /// The queues, unless an earlier error has ruined the context.
    fn queues(&self) -> Status<MutexGuard<'_, Queues>> {
        let queues = lock(&self.queues);
        queues.sticky_error.map_or(Ok(queues), Err)
    }

    pub fn create_stream(&self) -> Status<usize> {
        let mut queues = self.queues()?;
        queues.streams.push(Stream::default());
        Ok(queues.streams.len() - 1)
    }

    /// Returns how much work the stream has been given so far.
    fn submit(&self, stream: usize, work: Work) -> Status<u64> {
        let mut queues = self.queues()?;
        queues.used |= matches!(work, Work::Launch { .. } | Work::Library(_));
        let stream = queues.streams.get_mut(stream).ok_or(INVALID_HANDLE)?;
        stream.queue.push_back(work);
        stream.submitted += 1;
        self.changed.notify_all();
        Ok(stream.submitted)
    }

    fn wait_until(&self, stream: usize, completed: u64) -> Status {
        let waiting = |queues: &mut Queues| {
            queues.streams[stream].completed < completed && queues.sticky_error.is_none()
        };
        drop(self.changed.wait_while(self.queues()?, waiting));
        self.queues().map(drop)
    }

    pub fn synchronize(&self, stream: usize) -> Status {
        let submitted = self
            .queues()?
            .streams
            .get(stream)
            .ok_or(INVALID_HANDLE)?
            .submitted;
        self.wait_until(stream, submitted)
    }

    /// The memory as it is now, whatever is still queued.
    pub fn memory(&self) -> Status<MutexGuard<'_, DeviceMemory>> {
        let temperature_c = self.temperature_c()?;
        let mut memory = lock(&self.memory);
        memory.set_faults(self.card.acting(temperature_c));
        Ok(memory)
    }

    /// The memory, once all queued work is done.
    pub fn settled_memory(&self) -> Status<MutexGuard<'_, DeviceMemory>> {
        let streams = self.queues()?.streams.len();
        (0..streams).try_for_each(|stream| self.synchronize(stream))?;
        self.memory()
    }

    pub fn allocate(&self, bytes: usize) -> Status<u64> {
        require(bytes > 0, INVALID_VALUE)?;
        let mut memory = self.settled_memory()?;
        let address = memory.allocate(bytes).ok_or(OUT_OF_MEMORY)?;
        let held = memory.held();
        let ours = |client: &&mut (u32, u64)| client.0 == std::process::id();
        let note = |state: &mut CardState| {
            state
                .clients
                .iter_mut()
                .filter(ours)
                .for_each(|client| client.1 = held)
        };
        self.node
            .update(&self.card, note)
            .map(|_| address)
            .map_err(|_| UNKNOWN)
    }

    pub fn load_module(&self, ptx: &str) -> Status<usize> {
        let module = Module::parse(ptx).map_err(|error| {
            eprintln!("gpu-sim: {error}");
            INVALID_PTX
        })?;
        let driver = &self.node.spec.driver;
        require(
            module.version <= driver.ptx,
            if driver.branch < 455 {
                INVALID_PTX
            } else {
                UNSUPPORTED_PTX_VERSION
            },
        )?;
        require(module.target <= self.card.model.target(), NO_BINARY_FOR_GPU)?;
        require(
            module
                .kernels
                .iter()
                .all(|kernel| kernel.shared_bytes <= MAX_SHARED_BYTES),
            INVALID_PTX,
        )?;
        let mut queues = self.queues()?;
        queues.modules.push(Arc::new(module));
        Ok(queues.modules.len() - 1)
    }

    pub fn function(&self, module: usize, name: &str) -> Status<usize> {
        let mut queues = self.queues()?;
        let kernels = &queues.modules.get(module).ok_or(INVALID_HANDLE)?.kernels;
        let kernel = kernels
            .iter()
            .position(|kernel| kernel.name == name)
            .ok_or(NOT_FOUND)?;
        queues.functions.push((module, kernel));
        Ok(queues.functions.len() - 1)
    }

    /// `parameter` reads the caller's parameter with this index and size.
    pub fn launch(
        &self,
        stream: usize,
        function: usize,
        grid: [u32; 3],
        block: [u32; 3],
        parameter: impl Fn(usize, usize) -> Status<u64>,
    ) -> Status {
        let mut queues = self.queues()?;
        let (module_index, kernel) = *queues.functions.get(function).ok_or(INVALID_HANDLE)?;
        let module = queues.modules[module_index].clone();
        let is_new = !queues.launched.contains(&(module_index, kernel));
        let within = |sides: [u32; 3], limits: [u32; 3]| {
            sides
                .iter()
                .zip(limits)
                .all(|(side, limit)| (1..=limit).contains(side))
        };
        require(
            within(grid, [i32::MAX as u32, 65_535, 65_535]) && within(block, [1024, 1024, 64]),
            INVALID_VALUE,
        )?;
        require(
            block.iter().product::<u32>() <= module.kernels[kernel].max_threads.unwrap_or(1024),
            INVALID_VALUE,
        )?;
        require(
            grid.iter().map(|&side| u64::from(side)).product::<u64>() <= MAX_BLOCKS,
            INVALID_VALUE,
        )?;
        if is_new {
            drop(queues);
            require(
                self.settled_memory()?.free_and_total().0 >= LAZY_LOAD_BYTES,
                OUT_OF_MEMORY,
            )?;
            queues = self.queues()?;
            queues.launched.insert((module_index, kernel));
        }
        drop(queues);
        let sizes = module.kernels[kernel].parameter_bytes.iter().enumerate();
        let parameters = sizes
            .map(|(index, &bytes)| parameter(index, bytes))
            .collect::<Status<_>>()?;
        self.submit(
            stream,
            Work::Launch {
                module,
                kernel,
                grid,
                block,
                parameters,
            },
        )
        .map(drop)
    }

    pub fn queue_copy(&self, stream: usize, job: Job) -> Status {
        self.submit(stream, Work::Copy(job)).map(drop)
    }

    pub fn queue_library_kernel(&self, stream: usize, job: Job) -> Status {
        self.submit(stream, Work::Library(job)).map(drop)
    }

    pub fn temperature_c(&self) -> Status<f64> {
        Ok(self.queues()?.temperature_c)
    }

    pub fn create_event(&self) -> Status<usize> {
        let mut queues = self.queues()?;
        queues.events.push(Event::default());
        Ok(queues.events.len() - 1)
    }

    pub fn record(&self, event: usize, stream: usize) -> Status {
        require(event < self.queues()?.events.len(), INVALID_HANDLE)?;
        let after = self.submit(stream, Work::Record(event))?;
        let event = &mut self.queues()?.events[event];
        event.stream = stream;
        event.after = after;
        Ok(())
    }

    pub fn wait_for(&self, event: usize) -> Status {
        let &Event { stream, after, .. } =
            self.queues()?.events.get(event).ok_or(INVALID_HANDLE)?;
        self.wait_until(stream, after)
    }

    pub fn time_of(&self, event: usize) -> Status<f64> {
        let queues = self.queues()?;
        let event = queues.events.get(event).ok_or(INVALID_HANDLE)?;
        require(
            event.after <= queues.streams[event.stream].completed,
            NOT_READY,
        )?;
        event.at_s.ok_or(INVALID_HANDLE)
    }

    fn ruin(&self, error: u32) {
        lock(&self.queues).sticky_error.get_or_insert(error);
        self.changed.notify_all();
    }

    fn beat(&self, brown_outs: u32) {
        loop {
            let mut queues = lock(&self.queues);
            let working = queues.launching && queues.sticky_error.is_none();
            let loaded = std::mem::take(&mut queues.used) || working;
            let draw = loaded.then(|| queues.draw());
            drop(queues);
            match self.node.update(&self.card, |state| {
                draw.into_iter().for_each(|draw| state.load(draw))
            }) {
                Ok(state) if !state.lost && state.brown_outs == brown_outs => {
                    lock(&self.queues).temperature_c = state.temperature_c
                }
                _ => return self.ruin(LAUNCH_FAILED),
            }
            self.node
                .strain_supply()
                .and_then(|()| self.node.jolt_supply())
                .ok();
            std::thread::sleep(HEARTBEAT);
        }
    }

    fn execute(&self, mut silicon: Silicon) {
        // A real card takes no processor time from the product. This thread yields its own where it can.
        rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10).ok();
        while let Some((stream, work)) = self.next_work() {
            match self.perform(stream, work, &mut silicon) {
                Ok(seconds) => {
                    let stream = &mut lock(&self.queues).streams[stream];
                    stream.clock_s += seconds;
                    stream.completed += 1;
                }
                Err(error) => return self.ruin(error),
            }
            self.changed.notify_all();
        }
        self.ruin(UNKNOWN);
    }

    /// Waits for some, and takes it from any stream that has some.
    fn next_work(&self) -> Option<(usize, Work)> {
        let is_idle =
            |queues: &mut Queues| queues.streams.iter().all(|stream| stream.queue.is_empty());
        let mut queues = self.changed.wait_while(lock(&self.queues), is_idle).ok()?;
        let streams = queues.streams.iter_mut().enumerate();
        let waiting: Vec<_> = streams
            .filter(|(_, stream)| !stream.queue.is_empty())
            .collect();
        let (index, stream) = lock(&self.random).choice(waiting)?;
        Some((index, stream.queue.pop_front()?))
    }

    fn note_launch(&self, stream: usize, used_tensor_cores: bool) {
        let mut queues = lock(&self.queues);
        queues.launching = false;
        queues.streams[stream].last_launch = Some(Instant::now());
        if used_tensor_cores {
            queues.last_tensor_launch = Some(Instant::now());
        }
    }

    fn perform(&self, stream: usize, work: Work, silicon: &mut Silicon) -> Status<f64> {
        match work {
            Work::Record(event) => {
                let mut queues = self.queues()?;
                queues.events[event].at_s = Some(queues.streams[stream].clock_s);
                Ok(0.0)
            }
            Work::Copy(job) => job(self, silicon),
            Work::Library(job) => {
                self.queues()?.launching = true;
                let outcome = job(self, silicon);
                self.note_launch(stream, true);
                outcome
            }
            Work::Launch {
                module,
                kernel,
                grid,
                block,
                parameters,
            } => {
                self.queues()?.launching = true;
                let temperature = || self.temperature_c().ok();
                if self
                    .card
                    .acting(temperature().unwrap_or(0.0))
                    .any(|fault| fault == Kind::Hang {})
                {
                    super::block_for_ever();
                }
                let launch = Launch {
                    kernel: &module.kernels[kernel],
                    grid,
                    block,
                    parameters: &parameters,
                };
                let outcome = silicon.run(&launch, &mut lock(&self.memory), temperature);
                self.note_launch(stream, silicon.used_tensor_cores());
                let Ecc {
                    corrected,
                    uncorrected,
                } = std::mem::take(&mut silicon.ecc);
                if corrected > 0 || uncorrected {
                    let note = |state: &mut CardState| {
                        state.ecc_corrected += corrected;
                        state.ecc_uncorrected += u64::from(uncorrected);
                        state.xids.extend(uncorrected.then(|| {
                            (
                                48,
                                "An uncorrectable double bit error (DBE) has been detected.".into(),
                            )
                        }));
                    };
                    self.node.update(&self.card, note).map_err(|_| UNKNOWN)?;
                }
                outcome.map_err(|fault| {
                    if uncorrected {
                        ECC_UNCORRECTABLE
                    } else {
                        self.raise(&launch.kernel.name, &fault)
                    }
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
            .update(&self.card, |state| {
                state.xids.push((xid, format!("{kernel}: {fault}")))
            })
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
        let mut fleet = Fleet::parse(&format!(
            "[[node]]\nnames = 'n'\ngpus = ['{model}']\ndriver = '{driver}'"
        ))
        .unwrap();
        let folder = tempfile::tempdir().unwrap();
        let node = Node::create(folder.path().into(), fleet.nodes.remove(0)).unwrap();
        (Context::create(&node, &node.spec.cards[0]).unwrap(), folder)
    }

    #[test]
    fn ptx_that_is_too_new_is_refused() {
        let load = |model, driver, ptx: &str| context(model, driver).0.load_module(ptx);
        assert_eq!(load("TITAN Xp", "470.1", PTX), Ok(0));
        assert_eq!(
            load("TITAN Xp", "470.1", &PTX.replace("7.0", "7.8")),
            Err(UNSUPPORTED_PTX_VERSION)
        );
        assert_eq!(load("TITAN Xp", "440.1", PTX), Err(INVALID_PTX));
        assert_eq!(
            load("GeForce GTX 950M", "470.1", PTX),
            Err(NO_BINARY_FOR_GPU)
        );
    }

    #[test]
    fn bad_shapes_and_a_first_launch_on_a_full_card_are_refused() {
        let (context, _folder) = context("TITAN Xp", "550.1");
        let poke = context
            .function(context.load_module(PTX).unwrap(), "poke")
            .unwrap();
        for (grid, block) in [
            ([0, 1, 1], [1, 1, 1]),
            ([1, 65_536, 1], [1, 1, 1]),
            ([1, 1, 1], [65, 1, 1]),
        ] {
            assert_eq!(
                context.launch(DEFAULT_STREAM, poke, grid, block, |_, _| Ok(0)),
                Err(INVALID_VALUE)
            );
        }
        let free = context.settled_memory().unwrap().free_and_total().0;
        let all = context.allocate(free).unwrap();
        assert_eq!(
            context.launch(DEFAULT_STREAM, poke, [1; 3], [1; 3], |_, _| Ok(all)),
            Err(OUT_OF_MEMORY)
        );
    }

    #[test]
    fn two_streams_keep_no_order_between_them() {
        let (context, _folder) = context("TITAN Xp", "550.1");
        let streams = [
            context.create_stream().unwrap(),
            context.create_stream().unwrap(),
        ];
        let order = Arc::new(Mutex::new(Vec::new()));
        // Nothing runs until all is queued.
        let mut held = lock(&order);
        for stream in streams.into_iter().flat_map(|stream| [stream; 50]) {
            let order = order.clone();
            let job: Job = Box::new(move |_, _| {
                lock(&order).push(stream);
                Ok(0.0)
            });
            context.queue_copy(stream, job).unwrap();
        }
        held.clear();
        drop(held);
        drop(context.settled_memory().unwrap());
        assert!(lock(&order).len() == 100 && !lock(&order).is_sorted());
    }

    #[test]
    fn an_overrun_surfaces_late_sticks_and_is_logged() {
        let (context, _folder) = context("TITAN Xp", "550.1");
        let poke = context
            .function(context.load_module(PTX).unwrap(), "poke")
            .unwrap();
        let buffer = context.allocate(64).unwrap();
        assert_eq!(
            context.launch(DEFAULT_STREAM, poke, [1; 3], [1; 3], |_, _| Ok(buffer + 64)),
            Ok(())
        );
        assert_eq!(context.settled_memory().err(), Some(ILLEGAL_ADDRESS));
        assert_eq!(context.create_event(), Err(ILLEGAL_ADDRESS));
        let log = std::fs::read_to_string(context.node.kernel_log()).unwrap();
        assert!(
            log.starts_with("NVRM: Xid (PCI:0000:1a:00): 31, poke: PTX line 11"),
            "{log}"
        );
    }
}
