//! The device under test, and the head of the report.

use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use mlx5_umr::device::{self, Device, Mlx5dv};
use mlx5_umr::sim::Sim;
use mlx5_umr::umr::Nic;

pub struct Target {
    pub nic: Nic,
    name: String,
    kind: Kind,
}

enum Kind {
    Model(Sim),
    Card(Arc<Mlx5dv>),
    Vfio,
}

impl Target {
    /// Opens and probes a device, by default the first card, and prints what it is.
    pub fn open(name: Option<&str>) -> Result<Self> {
        let name = match name {
            Some(name) => name.into(),
            None => {
                Mlx5dv::list().context("nothing to test (`--device sim` is the model)")?.remove(0)
            }
        };
        let (device, kind) = open(&name).with_context(|| format!("cannot open {name}"))?;
        row("hw-tests", env!("CARGO_PKG_VERSION"));
        row("device", &device.description());
        describe_host();
        let caps = format!("{:#?}", device.capabilities());
        let fields: Vec<_> = caps.lines().filter_map(|line| line.strip_prefix("    ")).collect();
        for (index, fields) in fields.chunks(3).enumerate() {
            row(if index == 0 { "capabilities" } else { "" }, &fields.join(" "));
        }
        let nic = Nic::new(device).context("the probes failed")?;
        row("probes", &format!("{:?}\n", nic.support()));
        Ok(Self { nic, name, kind })
    }

    /// The device, if the kernel's driver has it.
    pub fn card(&self) -> Result<Arc<Mlx5dv>> {
        match &self.kind {
            Kind::Card(card) => Ok(card.clone()),
            _ => bail!("only a device such as mlx5_0 has verbs QPs"),
        }
    }

    /// Another PD of ours on the same card.
    pub fn second_pd(&self) -> Result<Arc<dyn Device>> {
        match &self.kind {
            Kind::Model(sim) => Ok(sim.new_pd().device()),
            Kind::Card(_) => Ok(device::open(&self.name)?),
            Kind::Vfio => bail!("a VFIO function opens only once"),
        }
    }

    /// The model also notes what a card might let pass. Such a note fails the test.
    pub fn model_is_content(&self) -> Result<()> {
        let Kind::Model(sim) = &self.kind else { return Ok(()) };
        let flagged = sim.take_violations().into_iter().find(|it| it.fault.is_none());
        flagged.map_or(Ok(()), |violation| Err(violation.into()))
    }
}

fn open(name: &str) -> Result<(Arc<dyn Device>, Kind)> {
    let model = |sim: Sim| (sim.device(), Kind::Model(sim));
    Ok(match name {
        "sim" => model(Sim::ordinary()),
        "sim-privileged" => model(Sim::privileged()),
        _ if name.starts_with("vfio:") => (device::open(name)?, Kind::Vfio),
        _ => {
            let card = Arc::new(Mlx5dv::open(name, Default::default())?);
            (card.clone(), Kind::Card(card))
        }
    })
}

fn describe_host() {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let kernel = read("/proc/sys/kernel/osrelease");
    row("host", &format!("{}, Linux {}", env::consts::ARCH, kernel.trim()));

    // The files' names end in rdma-core's version.
    let maps = read("/proc/self/maps");
    for library in ["/libibverbs.so", "/libmlx5.so"] {
        let line = maps.lines().find(|line| line.contains(library));
        if let Some((_, path)) = line.and_then(|line| line.split_once('/')) {
            row("library", &format!("/{path}"));
        }
    }

    let limits = read("/proc/self/limits");
    let locked = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"));
    row("memlock", locked.and_then(|it| it.split_whitespace().next()).unwrap_or("unknown"));
    for (name, value) in env::vars_os() {
        if name == "LD_PRELOAD" || name.as_encoded_bytes().starts_with(b"MLX5_") {
            row("setting", &format!("{}={}", name.display(), value.display()));
        }
    }
}

fn row(label: &str, text: &str) {
    println!("{label:14}{text}");
}
