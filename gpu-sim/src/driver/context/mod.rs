//! A CUDA context. Work is queued, runs later on another thread, and fails at some later call.
//! Its streams take turns in a seeded shuffle, so nothing may count on an order between them.

mod threads;

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use ptx_interpreter::{Kernel, Module};

use super::cuda_error::*;
use super::memory::DeviceMemory;
use super::silicon::Silicon;
use super::{Status, lock, require};
use crate::card::CardSpec;
use crate::fault::Kind;
use crate::node::Node;
use crate::state::{CardState, Client};

/// A kernel is loaded at its first launch, which needs this much free memory.
const LAZY_LOAD_BYTES: usize = 4096;
const MAX_SHARED_BYTES: usize = 48 << 10;
/// The most threads that a block can have.
pub const MAX_THREADS: u32 = 1024;
/// The longest sides of a grid and of a block, in x, y and z.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
/// This limit is the simulator's own, since it lists a launch's blocks in memory.
const MAX_BLOCKS: u64 = 1 << 28;
/// The first driver that has an error of its own for PTX that is too new.
const UNSUPPORTED_PTX_SINCE: u32 = 455;

/// The stream of a call that names none.
pub const DEFAULT_STREAM: usize = 0;

/// Does its work when its turn comes, and gives the modelled seconds.
pub type Job = Box<dyn FnOnce(&Context, &mut Silicon) -> Status<f64> + Send>;

struct QueuedLaunch {
    module: Arc<Module>,
    /// The kernel's index in the module.
    kernel: usize,
    grid: [u32; 3],
    block: [u32; 3],
    parameters: Vec<u64>,
}

/// One item in a stream.
enum Work {
    Launch(QueuedLaunch),
    /// A library's kernel, on the tensor cores.
    Library(Job),
    /// A copy, which does not count as load.
    Copy(Job),
    /// Gives the event with this index the stream's time.
    Record(usize),
}

#[derive(Default)]
struct Event {
    stream: usize,
    /// It is complete once this many items of its stream's work are.
    after: u64,
    /// Its time by its stream's clock, once it has been reached.
    at_s: Option<f64>,
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    /// How many items it has been given so far, and how many of those are done.
    submitted: u64,
    completed: u64,
    /// The modelled time of all that it has done.
    clock_s: f64,
    last_launch: Option<Instant>,
}

/// A kernel, by its module's index and its own in that module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Function {
    module: usize,
    kernel: usize,
}

#[derive(Clone, Copy)]
struct RunningKernel {
    on_tensor_cores: bool,
}

/// What the caller's threads and the context's own share, apart from the memory.
#[derive(Default)]
struct Queues {
    streams: Vec<Stream>,
    events: Vec<Event>,
    modules: Vec<Arc<Module>>,
    functions: Vec<Function>,
    /// The kernels that have been launched before, and so are loaded.
    loaded: HashSet<Function>,
    /// Once this is set, every call fails with it.
    sticky_error: Option<u32>,
    /// The card's temperature as of the last heartbeat.
    temperature_c: f64,
    /// Whether a kernel has been queued since the last heartbeat.
    was_given_work: bool,
    running_kernel: Option<RunningKernel>,
    last_tensor_launch: Option<Instant>,
}

/// One process's use of one card. It lasts until the process ends.
pub struct Context {
    node: Node,
    /// The card that it is on.
    pub card: CardSpec,
    /// The source of its choices between streams, and of the damage to its copies.
    pub random: Mutex<fastrand::Rng>,
    /// It has a bit, by index, for each card whose memory it may reach.
    reachable_cards: AtomicU32,
    memory: Mutex<DeviceMemory>,
    queues: Mutex<Queues>,
    /// This is signalled whenever work is queued or done, and when the context is ruined.
    changed: Condvar,
}

fn spawn(body: impl FnOnce() + Send + 'static) -> Status {
    let thread = std::thread::Builder::new();
    thread.spawn(body).map_err(|_| UNKNOWN)?;
    Ok(())
}

fn check_shape(kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Status {
    for axis in 0..3 {
        require((1..=MAX_GRID[axis]).contains(&grid[axis]), INVALID_VALUE)?;
        require((1..=MAX_BLOCK[axis]).contains(&block[axis]), INVALID_VALUE)?;
    }
    let threads: u32 = block.iter().product();
    let most_threads = kernel.max_threads.unwrap_or(MAX_THREADS);
    require(threads <= most_threads, INVALID_VALUE)?;
    let blocks: u64 = grid.into_iter().map(u64::from).product();
    require(blocks <= MAX_BLOCKS, INVALID_VALUE)
}

impl Context {
    /// Makes this process a client of the card, and starts the context's threads.
    pub fn create(node: &Node, card: &CardSpec) -> Status<Arc<Self>> {
        let others = node.state_of(card).map_err(|_| UNKNOWN)?.clients;
        let is_taken = card.has(Kind::ExclusiveMode {}) && !others.is_empty();
        require(!is_taken, DEVICE_UNAVAILABLE)?;
        let pid = std::process::id();
        let join = |state: &mut CardState| {
            state.clients.push(Client { pid, bytes: 0 });
            state.contexts_made += 1;
        };
        let state = node.update(card, join).map_err(|_| UNKNOWN)?;
        require(!state.lost, UNKNOWN)?;

        let total_bytes = card.scaled_bytes();
        let held_by_clients: u64 = state.clients.iter().map(|client| client.bytes).sum();
        let taken_bytes = held_by_clients + state.held_by_strangers(card, total_bytes);
        let memory = DeviceMemory::new(total_bytes, taken_bytes, card.seed());
        let memory = memory.map_err(|_| OUT_OF_MEMORY)?;
        let queues = Queues {
            streams: vec![Stream::default()],
            temperature_c: state.temperature_c,
            ..Queues::default()
        };
        let context = Arc::new(Self {
            node: node.clone(),
            card: card.clone(),
            random: fastrand::Rng::with_seed(card.seed() ^ u64::from(pid)).into(),
            reachable_cards: 0.into(),
            memory: memory.into(),
            queues: queues.into(),
            changed: Condvar::new(),
        });

        let silicon = Silicon::new(card.clone(), state.loaded_ms);
        let executor = context.clone();
        spawn(move || executor.execute(silicon))?;
        let follower = context.clone();
        spawn(move || follower.follow_card(state.brown_outs))?;
        Ok(context)
    }

    /// The queues, unless an earlier error has ruined the context.
    fn queues(&self) -> Status<MutexGuard<'_, Queues>> {
        let queues = lock(&self.queues);
        match queues.sticky_error {
            Some(error) => Err(error),
            None => Ok(queues),
        }
    }

    fn update_card(&self, change: impl FnOnce(&mut CardState)) -> Status {
        self.node.update(&self.card, change).map_err(|_| UNKNOWN)?;
        Ok(())
    }

    /// The card's temperature, as of a moment ago.
    pub fn temperature_c(&self) -> Status<f64> {
        Ok(self.queues()?.temperature_c)
    }

    /// Lets its copies go directly to that card from now on.
    pub fn enable_peer_access(&self, peer: &CardSpec) {
        self.reachable_cards.fetch_or(1 << peer.index, Relaxed);
    }

    /// Whether its copies go directly to that card.
    pub fn has_peer_access(&self, peer: &CardSpec) -> bool {
        self.reachable_cards.load(Relaxed) & (1 << peer.index) != 0
    }

    /// Returns the new stream's index.
    pub fn create_stream(&self) -> Status<usize> {
        let mut queues = self.queues()?;
        queues.streams.push(Stream::default());
        Ok(queues.streams.len() - 1)
    }

    /// Returns how much work the stream has been given so far.
    fn submit(&self, stream: usize, work: Work) -> Status<u64> {
        let mut queues = self.queues()?;
        queues.was_given_work |= matches!(work, Work::Launch(_) | Work::Library(_));
        let stream = queues.streams.get_mut(stream).ok_or(INVALID_HANDLE)?;
        stream.queue.push_back(work);
        stream.submitted += 1;
        self.changed.notify_all();
        Ok(stream.submitted)
    }

    /// Waits until the stream has completed that much work, or the context is ruined.
    fn wait_until(&self, stream: usize, completed: u64) -> Status {
        let must_wait = |queues: &mut Queues| {
            queues.streams[stream].completed < completed && queues.sticky_error.is_none()
        };
        let queues = self.changed.wait_while(self.queues()?, must_wait);
        match queues.unwrap_or_else(PoisonError::into_inner).sticky_error {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Waits until the stream has done all that it has been given.
    pub fn synchronize(&self, stream: usize) -> Status {
        let submitted = {
            let queues = self.queues()?;
            queues.streams.get(stream).ok_or(INVALID_HANDLE)?.submitted
        };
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
        for stream in 0..streams {
            self.synchronize(stream)?;
        }
        self.memory()
    }

    /// Returns the address of the new allocation.
    pub fn allocate(&self, bytes: usize) -> Status<u64> {
        require(bytes > 0, INVALID_VALUE)?;
        let mut memory = self.settled_memory()?;
        let address = memory.allocate(bytes).ok_or(OUT_OF_MEMORY)?;
        self.update_card(|state| {
            for client in &mut state.clients {
                if client.pid == std::process::id() {
                    client.bytes = memory.held_bytes();
                }
            }
        })?;
        Ok(address)
    }

    /// Reads a module, unless it is too new for the driver or the card, and returns its index.
    pub fn load_module(&self, ptx: &str) -> Status<usize> {
        let module = Module::parse(ptx).map_err(|error| {
            eprintln!("gpu-sim: {error}");
            INVALID_PTX
        })?;
        let driver = &self.node.spec.driver;
        if module.version > driver.ptx {
            require(driver.branch >= UNSUPPORTED_PTX_SINCE, INVALID_PTX)?;
            return Err(UNSUPPORTED_PTX_VERSION);
        }
        require(module.target <= self.card.model.target(), NO_BINARY_FOR_GPU)?;
        for kernel in &module.kernels {
            require(kernel.shared_bytes <= MAX_SHARED_BYTES, INVALID_PTX)?;
        }
        let mut queues = self.queues()?;
        queues.modules.push(Arc::new(module));
        Ok(queues.modules.len() - 1)
    }

    /// Finds a kernel in a module, and returns the index by which to launch it.
    pub fn function(&self, module: usize, name: &str) -> Status<usize> {
        let mut queues = self.queues()?;
        let kernels = &queues.modules.get(module).ok_or(INVALID_HANDLE)?.kernels;
        let kernel = kernels.iter().position(|kernel| kernel.name == name);
        let kernel = kernel.ok_or(NOT_FOUND)?;
        queues.functions.push(Function { module, kernel });
        Ok(queues.functions.len() - 1)
    }

    /// Queues a kernel. `parameter` reads the caller's parameter with this index and size.
    pub fn launch(
        &self,
        stream: usize,
        function: usize,
        grid: [u32; 3],
        block: [u32; 3],
        parameter: impl Fn(usize, usize) -> Status<u64>,
    ) -> Status {
        let function = self.queues()?.functions.get(function).copied();
        let function = function.ok_or(INVALID_HANDLE)?;
        let module = self.queues()?.modules[function.module].clone();
        let kernel = &module.kernels[function.kernel];
        check_shape(kernel, grid, block)?;
        self.load_lazily(function)?;

        let mut parameters = Vec::new();
        for (index, &bytes) in kernel.parameter_bytes.iter().enumerate() {
            parameters.push(parameter(index, bytes)?);
        }
        let launch = QueuedLaunch {
            module,
            kernel: function.kernel,
            grid,
            block,
            parameters,
        };
        self.submit(stream, Work::Launch(launch))?;
        Ok(())
    }

    /// Fails, as a real driver does, if a kernel's first launch finds the card's memory full.
    fn load_lazily(&self, function: Function) -> Status {
        if self.queues()?.loaded.contains(&function) {
            return Ok(());
        }
        let free_bytes = self.settled_memory()?.free_bytes();
        require(free_bytes >= LAZY_LOAD_BYTES, OUT_OF_MEMORY)?;
        self.queues()?.loaded.insert(function);
        Ok(())
    }

    /// Queues a copy, which does not heat the card.
    pub fn queue_copy(&self, stream: usize, job: Job) -> Status {
        self.submit(stream, Work::Copy(job))?;
        Ok(())
    }

    /// Queues the work of a library, which counts as a kernel on the tensor cores.
    pub fn queue_library_kernel(&self, stream: usize, job: Job) -> Status {
        self.submit(stream, Work::Library(job))?;
        Ok(())
    }

    /// Returns the new event's index.
    pub fn create_event(&self) -> Status<usize> {
        let mut queues = self.queues()?;
        queues.events.push(Event::default());
        Ok(queues.events.len() - 1)
    }

    /// Puts the event behind all that the stream has been given so far.
    pub fn record(&self, event: usize, stream: usize) -> Status {
        require(event < self.queues()?.events.len(), INVALID_HANDLE)?;
        let after = self.submit(stream, Work::Record(event))?;
        let event = &mut self.queues()?.events[event];
        event.stream = stream;
        event.after = after;
        Ok(())
    }

    /// Waits until the event's stream has reached it.
    pub fn wait_for(&self, event: usize) -> Status {
        let &Event { stream, after, .. } =
            self.queues()?.events.get(event).ok_or(INVALID_HANDLE)?;
        self.wait_until(stream, after)
    }

    /// The modelled time at which the event's stream reached it, in seconds.
    pub fn time_of(&self, event: usize) -> Status<f64> {
        let queues = self.queues()?;
        let event = queues.events.get(event).ok_or(INVALID_HANDLE)?;
        let is_reached = event.after <= queues.streams[event.stream].completed;
        require(is_reached, NOT_READY)?;
        event.at_s.ok_or(INVALID_HANDLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fleet;

    /// A kernel that writes one word. The store is on line 11.
    const PTX: &str = "\
        .version 7.0
        .target sm_61
        .address_size 64
        .visible .entry poke(
        .param .u64 to
        )
        .maxntid 64, 1, 1
        {
        .reg .b64 %rd<1>;
        ld.param.u64 %rd0, [to];
        st.global.u32 [%rd0], 7;
        }";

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
        let load = |model, driver, ptx: &str| {
            let (context, _folder) = context(model, driver);
            context.load_module(ptx)
        };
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
        let free = context.settled_memory().unwrap().free_bytes();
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
        let held = lock(&order);
        for stream in streams.into_iter().flat_map(|stream| [stream; 50]) {
            let order = order.clone();
            let job: Job = Box::new(move |_, _| {
                lock(&order).push(stream);
                Ok(0.0)
            });
            context.queue_copy(stream, job).unwrap();
        }
        drop(held);
        for stream in streams {
            context.synchronize(stream).unwrap();
        }
        let order = lock(&order);
        assert_eq!(order.len(), 100);
        assert!(!order.is_sorted());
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
