package ai.treelr.example;

import java.io.ByteArrayOutputStream;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;

/**
 * onnxruntime's Java binding passes every string in JNI's modified UTF-8, which encodes NUL and the characters above
 * U+FFFF, such as emoji, differently from the UTF-8 of an ONNX file. This re-encodes the model's categories to match.
 */
public final class ModifiedUtf8 {
  // The protobuf fields that lead to the categories: ModelProto.graph, .node, .attribute, .strings.
  private static final int[] PATH = {7, 1, 5, 9};

  private ModifiedUtf8() {}

  /** The bytes of an ONNX file, as they should be passed to {@code createSession}. */
  public static byte[] encodeCategories(byte[] file) {
    try {
      byte[] changed = rewrite(ByteBuffer.wrap(file), 0);
      return changed == null ? file : changed;
    } catch (BufferUnderflowException | IndexOutOfBoundsException | ArithmeticException error) {
      throw new IllegalArgumentException("The model is not a whole ONNX file", error);
    }
  }

  /** The message with its categories re-encoded, or null if none changes. */
  private static byte[] rewrite(ByteBuffer message, int depth) {
    if (depth == PATH.length) {
      return encode(message);
    }
    ByteArrayOutputStream out = new ByteArrayOutputStream(0);
    int copied = 0;
    while (message.hasRemaining()) {
      long tag = readVarint(message);
      int afterTag = message.position();
      switch ((int) (tag & 7)) {
        case 0 -> readVarint(message);
        case 1 -> message.getLong();
        case 5 -> message.getInt();
        case 2 -> {
          int size = Math.toIntExact(readVarint(message));
          ByteBuffer field = message.slice(message.position(), size);
          message.position(message.position() + size);
          byte[] changed = tag >>> 3 == PATH[depth] ? rewrite(field, depth + 1) : null;
          if (changed != null) {
            out.write(message.array(), message.arrayOffset() + copied, afterTag - copied);
            writeVarint(out, changed.length);
            out.writeBytes(changed);
            copied = message.position();
          }
        }
        default -> throw new IllegalArgumentException("The model is not an ONNX file");
      }
    }
    if (copied == 0) {
      return null;
    }
    out.write(message.array(), message.arrayOffset() + copied, message.limit() - copied);
    return out.toByteArray();
  }

  /** The text in modified UTF-8, or null if that is what it already is. */
  private static byte[] encode(ByteBuffer text) {
    ByteArrayOutputStream out = new ByteArrayOutputStream(text.limit());
    while (text.hasRemaining()) {
      int first = text.get() & 0xFF;
      if (first == 0) {
        out.write(0xC0);
        out.write(0x80);
      } else if (first < 0xF0) {
        out.write(first);
      } else { // four bytes become two surrogates of three bytes each
        byte[] character = {(byte) first, text.get(), text.get(), text.get()};
        for (char surrogate : new String(character, StandardCharsets.UTF_8).toCharArray()) {
          out.write(0xE0 | surrogate >> 12);
          out.write(0x80 | surrogate >> 6 & 0x3F);
          out.write(0x80 | surrogate & 0x3F);
        }
      }
    }
    return out.size() == text.limit() ? null : out.toByteArray();
  }

  private static long readVarint(ByteBuffer bytes) {
    long value = 0;
    for (int shift = 0; ; shift += 7) {
      byte next = bytes.get();
      value |= (long) (next & 0x7F) << shift;
      if (next >= 0) {
        return value;
      }
    }
  }

  private static void writeVarint(ByteArrayOutputStream out, int value) {
    for (; value > 0x7F; value >>>= 7) {
      out.write(value & 0x7F | 0x80);
    }
    out.write(value);
  }
}
