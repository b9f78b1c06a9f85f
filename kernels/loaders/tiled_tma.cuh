// Both factors by tiled TMA.
#pragma once
#include "loaders/tiled_loader.cuh"

using Loader = TiledLoader<TiledFactor<TileA>>;
