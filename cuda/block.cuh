// Which part of a product a block takes.

#pragma once

#include "common.cuh"

// Blocks start in order, and run down a band of this many tiles before they move across. Those that
// run together then cover a patch of C that is nearly square, and find A and B in the level-2
// cache.
constexpr uint32_t BAND_TILES = 8;

struct Block {
    uint32_t tile_down, tile_across, split, batch;

    DEVICE explicit Block(const Product &product) : Block(product, blockIdx.x) {}

    DEVICE Block(const Product &product, uint32_t index) {
        batch = index;
        const uint32_t tile = take_digit(batch, product.tiles_down * product.tiles_across);
        split = take_digit(batch, product.splits);

        const uint32_t top = tile / product.tiles_across / BAND_TILES * BAND_TILES;
        tile_across = tile - top * product.tiles_across;
        tile_down = top + take_digit(tile_across, min(BAND_TILES, product.tiles_down - top));
    }
};
