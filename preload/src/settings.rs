//! The `MLX5_UMR_SIM_*` environment variables.

use std::sync::LazyLock;

use mlx5_umr::sim::Config;

const PREFIX: &str = "MLX5_UMR_SIM_";

/// Read once. With a bad setting the device cannot be opened.
pub static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_environment);

#[derive(Debug)]
pub struct Settings {
    pub valid: bool,
    pub config: Config,
    pub roce: bool,
    /// The first entry of the GID table that is not empty.
    pub first_gid: u32,
    /// On RoCE, the first entry of the GID table that the kernel finds a route for.
    pub first_route: u32,
    /// The first entry of the P_Key table that makes the port a full member.
    pub first_pkey: u16,
    pub port_up: bool,
    pub devx: bool,
    pub locked_bytes: u64,
    pub fail_call: u64,
    pub trace: bool,
}

impl Settings {
    fn from_environment() -> Self {
        let mut config = Config::default();
        // rdma-core's own tests ask real cards for WQEs of more than 512 bytes.
        config.capabilities.max_wqe_bytes = 1024;
        config.capabilities.privileged = crate::PRIVILEGED;
        let mut settings = Self {
            valid: true,
            config,
            roce: false,
            first_gid: 0,
            first_route: 0,
            first_pkey: 0,
            port_up: true,
            devx: true,
            locked_bytes: u64::MAX,
            fail_call: 0,
            trace: false,
        };
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            if let Some(Err(why)) = name.strip_prefix(PREFIX).map(|key| settings.set(key, &value)) {
                eprintln!("mlx5-umr-preload: {name}={value}: {why}");
                settings.valid = false;
            }
        }
        settings
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let choice = |no, yes, expected| match value {
            _ if value == no => Ok(false),
            _ if value == yes => Ok(true),
            _ => Err(expected),
        };
        let switch = choice("0", "1", "expected 0 or 1");
        let number = value.parse::<u64>().map_err(|_| "expected a decimal number");
        match name {
            "LINK" => self.roce = choice("ib", "roce", "expected ib or roce")?,
            "PORT" => self.port_up = choice("down", "up", "expected up or down")?,
            "FIRST_GID" => self.first_gid = number?.try_into().unwrap_or(u32::MAX),
            "FIRST_ROUTE" => self.first_route = number?.try_into().unwrap_or(u32::MAX),
            "FIRST_PKEY" => self.first_pkey = number?.try_into().unwrap_or(u16::MAX),
            "DEVX" => self.devx = switch?,
            "MEMLOCK" => self.locked_bytes = number?,
            "MAX_WQE" => {
                let fits = |bytes: &u64| (256..=1024).contains(bytes) && bytes.is_multiple_of(64);
                let bytes = number.ok().filter(fits);
                self.config.capabilities.max_wqe_bytes =
                    bytes.ok_or("expected a multiple of 64 from 256 to 1024")? as u16;
            }
            "OFFSETS" if value == "ignored" => self.config.ignore_offsets = true,
            "OFFSETS" => self.config.offsets = switch.or(Err("expected 0, 1 or ignored"))?,
            "KSM" => self.config.ksm_updates = switch?,
            "HOLES" => self.config.holes = switch?,
            "FAIL_CALL" => self.fail_call = number?,
            "TRACE" => self.trace = switch?,
            _ => return Err("there is no such setting"),
        }
        Ok(())
    }
}
