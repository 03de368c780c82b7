//! A plan's circuits from its layout to its framework. Each is built when it is first needed, since a rank of a large
//! model needs a thousandth of the whole.

use std::sync::{Arc, Mutex, OnceLock};

use serde_json::Value;

use super::{Plan, writing};
use crate::compile::{Compiled, Facts, Focus, Needs, Settings};
use crate::error::Result;
use crate::mesh::{Grid, Rank};
use crate::plan::Circuit;
use crate::threads::lock;

/// A process that asks for more ranks than this is going through them all.
const MOST_SHARES: usize = 4;

#[derive(Debug, Default)]
pub struct Outward {
    whole: OnceLock<Arc<Circuit>>,
    shares: Mutex<Vec<(Rank, Share)>>,
}

/// A circuit that has one rank's tensors among its outputs.
#[derive(Debug, Clone)]
pub struct Share {
    pub circuit: Arc<Circuit>,
    /// Nothing, if it is the whole circuit.
    pub needs: Option<Arc<Needs>>,
}

impl Outward {
    /// With the whole circuit at hand, as in an older plan's file.
    pub fn built(whole: Arc<Circuit>) -> Self {
        Self { whole: whole.into(), ..Self::default() }
    }
}

impl Plan {
    /// A map without a layout has no circuit until it meets tensors.
    pub(crate) fn has_layout(&self) -> bool {
        self.outward.is_some()
    }

    /// The circuit to all ranks.
    pub(crate) fn whole(&self) -> Result<Option<&Arc<Circuit>>> {
        let Some(outward) = &self.outward else { return Ok(None) };
        if outward.whole.get().is_none() {
            let circuit = self.whole_under(&self.config, &self.choices)?;
            outward.whole.get_or_init(|| circuit);
        }
        Ok(outward.whole.get())
    }

    /// Compiling builds only one of each kind of tensor. This finds any fault among the others, and keeps nothing.
    pub(super) fn prove(&self) -> Result<()> {
        match &self.outward {
            Some(outward) if outward.whole.get().is_none() => self.whole_under(&self.config, &self.choices).map(drop),
            _ => Ok(()),
        }
    }

    pub(crate) fn whole_under(&self, config: &Value, choices: &Settings) -> Result<Arc<Circuit>> {
        Ok(Arc::new(self.build(config, choices, Focus::All)?.circuit))
    }

    pub(crate) fn share(&self, rank: Rank) -> Result<Option<Share>> {
        let Some(outward) = &self.outward else { return Ok(None) };
        let (rank, mut shares) = (Rank { vp: 0, ..rank }, lock(&outward.shares));
        if let Some((_, share)) = shares.iter().find(|(own, _)| *own == rank) {
            return Ok(Some(share.clone()));
        }
        if self.mesh == Grid::WHOLE || outward.whole.get().is_some() || shares.len() == MOST_SHARES {
            return Ok(self.whole()?.map(|whole| Share { circuit: whole.clone(), needs: None }));
        }
        let Compiled { circuit, layout_digest, .. } = self.build(&self.config, &self.choices, Focus::Rank(rank))?;
        let share = Share { needs: Some(Needs::of(&circuit, layout_digest).into()), circuit: circuit.into() };
        shares.push((rank, share.clone()));
        Ok(Some(share))
    }

    fn build(&self, config: &Value, choices: &Settings, focus: Focus) -> Result<Compiled> {
        let facts = Facts { config, settings: &self.settings, choices, degrees: self.mesh, focus, ..Facts::default() };
        let (compiled, _) = writing::write(&self.map.program()?, facts)?;
        compiled.circuit.validate()?;
        Ok(compiled)
    }
}
